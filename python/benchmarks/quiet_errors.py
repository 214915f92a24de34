"""The errors of 16 bits that give no NaN, in `torch.amp` and in ampc: `python -m benchmarks.quiet_errors`.

Each case is measured at the first applied step, with default settings, against eager fp32.
"""

import argparse
import copy
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import ampc

_MOST_SKIPS = 40


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    extra: Tensor
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    title: str
    model: nn.Module
    # Gives the loss and one more tensor.
    loss_fn: Callable[..., tuple[Tensor, Tensor]]
    batch: tuple[Tensor, ...]
    # Describes an outcome, given that of fp32.
    judge: Callable[[Outcome, Outcome], str]
    needs_gradients: bool = False


def _mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def _error_of_gradient(name: str) -> Callable[[Outcome, Outcome], str]:
    def judge(found: Outcome, exact: Outcome) -> str:
        mine, right = found.gradients[name].double(), exact.gradients[name].double()
        return f"{(mine - right).norm() / right.norm():.1%}"

    return judge


def _error_of_loss(found: Outcome, exact: Outcome) -> str:
    return f"{(found.loss / exact.loss - 1).abs():.1%}"


def neighbours() -> Case:
    def loss_fn(model: nn.Module, points: Tensor) -> tuple[Tensor, Tensor]:
        lengths = points.square().sum(1)
        near = (lengths[:, None] + lengths - 2 * points @ points.T).topk(8, largest=False).indices
        return model(points[near] - points[:, None]).float().square().mean(), near

    def judge(found: Outcome, exact: Outcome) -> str:
        return f"{1 - (found.extra[..., None] == exact.extra[:, None]).any(-1).float().mean():.1%}"

    points = torch.rand(512, 3) * 2 + torch.tensor([10.0, 0, 0])
    return Case("Wrong neighbours among points 10 m from the sensor", nn.Linear(3, 8), loss_fn, (points,), judge)


def codes() -> Case:
    def loss_fn(book: nn.Embedding, latents: Tensor) -> tuple[Tensor, Tensor]:
        distances = latents.square().sum(1, keepdim=True) - 2 * latents @ book.weight.T + book.weight.square().sum(1)
        choice = distances.argmin(1)
        return F.mse_loss(book(choice), latents), choice

    def judge(found: Outcome, exact: Outcome) -> str:
        return f"{(found.extra != exact.extra).float().mean():.1%}"

    book = nn.Embedding(512, 32)
    book.weight.detach().add_(2)
    return Case("Wrong codes of a vector quantiser", book, loss_fn, (torch.randn(1024, 32) + 2,), judge)


def similarity() -> Case:
    def loss_fn(image: nn.Embedding, b: Tensor) -> tuple[Tensor, Tensor]:
        bell = (-((torch.arange(7.0) - 3) ** 2) / 4.5).softmax(0)

        def blur(x: Tensor) -> Tensor:
            return F.conv2d(x, (bell[:, None] * bell)[None, None])

        a = image.weight.view_as(b)
        mean_a, mean_b = blur(a), blur(b)
        shared, spread = blur(a * b) - mean_a * mean_b, blur(a * a) - mean_a**2 + blur(b * b) - mean_b**2
        brightness = (2 * mean_a * mean_b + 1e-4) / (mean_a**2 + mean_b**2 + 1e-4)
        return 1 - (brightness * (2 * shared + 9e-4) / (spread + 9e-4)).float().mean(), mean_a

    image, clean = nn.Embedding(32, 32), 0.8 + 0.02 * torch.randn(1, 1, 32, 32)
    image.weight.detach().copy_(clean[0, 0] + 0.01 * torch.randn(32, 32))
    return Case("Error of an SSIM loss on a bright image", image, loss_fn, (clean,), _error_of_loss)


def timesteps() -> Case:
    def loss_fn(model: nn.Module, steps: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = model(steps[:, None] / 1000).float()
        return embeddings.square().mean(), embeddings

    def judge(found: Outcome, _: Outcome) -> str:
        return str(1000 - len(torch.unique(found.extra, dim=0)))

    title = "Timesteps of 1,000 that merge with another, after two layers of width 32"
    return Case(title, _mlp(1, 32, 32), loss_fn, (torch.arange(1000.0),), judge)


def log_probabilities() -> Case:
    def loss_fn(model: nn.Module, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(tokens[:, :-1], use_cache=False).logits.float()
        losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return losses.mean(), losses

    def judge(found: Outcome, exact: Outcome) -> str:
        return f"{(found.extra - exact.extra).abs().mean():.3f}"

    name, text = "distilbert/distilgpt2", Path("/usr/share/common-licenses/GPL-3").read_text()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batch = (tokens[1000 : 1000 + 2 * 129].view(2, 129),)
    return Case("Mean error of pretrained distilgpt2's log-probabilities", model, loss_fn, batch, judge)


def _classify(model: nn.Module, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(x).float()
    return F.cross_entropy(logits, labels), logits


def raw_features() -> Case:
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32), *_mlp(32, 32, 10))
    batch = 290 + torch.randn(256, 32), torch.randint(10, (256,))
    title = "Gradient error where features near 290 reach a batch norm"
    return Case(title, model, _classify, batch, _error_of_gradient("2.weight"), needs_gradients=True)


def layer_scale() -> Case:
    def loss_fn(model: nn.ModuleList, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return _classify(model[1], (x + model.gain * model[0](x)).mean(1), labels)

    model = nn.ModuleList([_mlp(32, 64, 32), nn.Linear(32, 10)])
    model.gain = nn.Parameter(torch.full((32,), 1e-6))
    batch = torch.randn(256, 196, 32), torch.randint(10, (256,))
    title = "Gradient error under a layer scale of 1e-6"
    return Case(title, model, loss_fn, batch, _error_of_gradient("0.0.weight"), needs_gradients=True)


def tiny_loss() -> Case:
    def loss_fn(model: nn.Module, x: Tensor, labels: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        loss, logits = _classify(model, x, labels)
        return loss * factor, logits

    batch = torch.randn(256, 32), torch.randint(10, (256,)), torch.tensor(1e-11)
    title = "Gradient error of a loss times a tensor of 1e-11"
    return Case(title, _mlp(32, 64, 10), loss_fn, batch, _error_of_gradient("0.weight"), needs_gradients=True)


CASES = neighbours, codes, similarity, timesteps, log_probabilities, raw_features, layer_scale, tiny_loss


def _gradients(model: nn.Module, scale: float = 1) -> dict[str, Tensor]:
    return {name: x.grad / scale for name, x in model.named_parameters() if x.grad is not None}


def in_pytorch(case: Case, dtype: torch.dtype | None) -> Outcome:
    """Under autocast, and in f16 with the scales that a `GradScaler` would try. With no type, in fp32."""
    scale = 65536.0 if dtype == torch.float16 else 1.0
    for _ in range(_MOST_SKIPS):
        model = copy.deepcopy(case.model)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss, extra = case.loss_fn(model, *case.batch)
        if case.needs_gradients:
            torch.autograd.backward(loss * scale)
        gradients = _gradients(model, scale)
        if all(gradient.isfinite().all() for gradient in gradients.values()):
            return Outcome(loss.detach(), extra.detach(), gradients)
        scale /= 2
    raise SystemExit(f"torch.amp skips every step of: {case.title}")


def in_ampc(case: Case, dtype: torch.dtype) -> Outcome:
    model = copy.deepcopy(case.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    step = ampc.compile_step(case.loss_fn, model, optimizer, dtype=dtype, keep_gradients=True)
    for _ in range(_MOST_SKIPS):
        result = step(*case.batch)
        if not result.skipped:
            return Outcome(result.loss, result.extras, _gradients(model))
    raise SystemExit(f"ampc skips every step of: {case.title}")


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.quiet_errors", description=__doc__).parse_args()
    warnings.simplefilter("ignore", ampc.OverflowWarning)
    print("| | `torch.amp` bf16 | ampc bf16 | `torch.amp` f16 | ampc f16 |\n|---|---:|---:|---:|---:|")
    for make in CASES:
        torch.manual_seed(0)
        case = make()
        exact, runs = in_pytorch(case, None), itertools.product((torch.bfloat16, torch.float16), (in_pytorch, in_ampc))
        cells = [case.judge(run(case, dtype), exact) for dtype, run in runs]
        print(f"| {case.title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
