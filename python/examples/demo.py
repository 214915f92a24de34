"""Trains a GPT with ampc, then with eager PyTorch from the same weights on the same batches."""

import argparse
import copy
import logging
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

import ampc
from examples.corpus import Batches, InputError, make_batches, project_docs, read_text

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
MAX_GRAD_NORM = 1.0
SMALL_GPT_DEFAULTS = {"steps": 150, "batch_size": 8, "length": 128, "learning_rate": 1e-3}
FINE_TUNING_DEFAULTS = {"steps": 100, "batch_size": 2, "length": 64, "learning_rate": 5e-5}


@dataclass
class Progress:
    loss: float
    scale: float = 1.0
    skipped: bool = False


Step = Callable[[Tensor], Progress]


def loss_fn(model: nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=tokens, labels=tokens).loss
    return loss


def ampc_step(model: nn.Module, options: argparse.Namespace) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    compiled = ampc.compile_step(
        loss_fn, model, optimizer, opt_level=options.opt_level, dtype=DTYPES[options.dtype], max_grad_norm=MAX_GRAD_NORM
    )

    def step(tokens: Tensor) -> Progress:
        result = compiled(tokens)
        return Progress(float(result.loss), result.scale, result.skipped)

    return step


def eager_step(model: nn.Module, options: argparse.Namespace) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, fused=True)

    def step(tokens: Tensor) -> Progress:
        optimizer.zero_grad()
        loss = loss_fn(model, tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        return Progress(loss.item())

    return step


@dataclass
class Run:
    name: str
    first_step_seconds: float
    tokens_per_second: float
    skipped: int
    training_loss: float  # the mean over the last tenth of the steps
    held_out_loss: float


def held_out_loss(model: nn.Module, batches: Batches) -> float:
    """Computed by eager PyTorch in fp32, whatever trained the weights."""
    with torch.no_grad():
        return statistics.fmean(loss_fn(model.eval(), row[None]).item() for row in batches.held_out)


def train(name: str, model: nn.Module, step: Step, batches: Batches) -> Run:
    history, seconds = [], []
    model.train()
    layout = "{desc:12} {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}<{remaining}{postfix}]"
    with tqdm(batches.training, desc=name, bar_format=layout, mininterval=0.1 if sys.stderr.isatty() else 5) as bar:
        for tokens in bar:
            start = time.perf_counter()
            progress = step(tokens)
            seconds.append(time.perf_counter() - start)
            history.append(progress)
            # The first step compiles or warms up, and is reported apart.
            rate = tokens.numel() / statistics.fmean(seconds[1:] or seconds)
            bar.set_postfix_str(f"loss {progress.loss:.3f}, scale {progress.scale:g}, {rate:,.0f} tokens/s", False)
    final_loss = statistics.fmean(progress.loss for progress in history[-max(1, len(history) // 10) :])
    skipped = sum(progress.skipped for progress in history)
    return Run(name, seconds[0], rate, skipped, final_loss, held_out_loss(model, batches))


def report(ours: Run, eager: Run) -> str:
    lines = [f"{'':12} {'first step':>11} {'tokens/s':>10} {'skipped':>8} {'training loss':>14} {'held-out loss':>14}"]
    lines += [
        f"{run.name:12} {run.first_step_seconds:9.1f} s {run.tokens_per_second:10,.0f} {run.skipped:8} "
        f"{run.training_loss:14.4f} {run.held_out_loss:14.4f}"
        for run in (ours, eager)
    ]
    lines.append(
        f"\nampc ran at {ours.tokens_per_second / eager.tokens_per_second:.2f} times the speed of {eager.name}. "
        f"Its training loss differs by {ours.training_loss / eager.training_loss - 1:+.2%}, "
        f"its held-out loss by {ours.held_out_loss / eager.held_out_loss - 1:+.2%}."
    )
    return "\n".join(lines)


def load(text: str, options: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    """The model, and the text in that model's tokens."""
    settings = {"use_cache": False, **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), options.dropout)}
    if options.model is None:
        sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": options.length, "vocab_size": 256}
        config = transformers.GPT2Config(**sizes, **settings, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config), torch.tensor(list(text.encode()))
    try:
        config = transformers.AutoConfig.from_pretrained(options.model, **settings)
        if config.model_type != "gpt2":
            raise InputError(f"--model takes a GPT-2 checkpoint, and {options.model} is a {config.model_type}")
        if options.length > config.n_positions:
            raise InputError(f"--length is {options.length}, but {options.model} takes {config.n_positions} at most")
        model = transformers.GPT2LMHeadModel.from_pretrained(options.model, config=config, dtype=torch.float32)
        return model, torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model).encode(text))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {options.model}: {error}") from error


def compare(options: argparse.Namespace) -> tuple[Run, Run]:
    text = read_text(options.text) if options.text else project_docs()
    torch.manual_seed(0)
    model, tokens = load(text, options)
    batches = make_batches(tokens.to(options.device), options.steps, options.batch_size, options.length)
    model.to(options.device)
    reference = copy.deepcopy(model)
    print(
        f"{options.model or 'A small GPT'} ({sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters) "
        f"on {options.text or 'the ampc docs'} ({len(tokens):,} tokens), on {options.device}. "
        f"The held-out loss starts at {held_out_loss(model, batches):.4f}.",
        flush=True,
    )
    ours = train(f"ampc {options.opt_level} {options.dtype}", model, ampc_step(model, options), batches)
    return ours, train("eager fp32", reference, eager_step(reference, options), batches)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev demo", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to train on (default: ampc's docs)")
    parser.add_argument("--model", help="a GPT-2 checkpoint to fine-tune, such as distilbert/distilgpt2, or a folder")
    for name, default in SMALL_GPT_DEFAULTS.items():
        explanation = f"default: {default:g}, or {FINE_TUNING_DEFAULTS[name]:g} with --model"
        parser.add_argument("--" + name.replace("_", "-"), type=type(default), metavar="N", help=explanation)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="default: bf16")
    parser.add_argument("--opt-level", choices=("O0", "O1", "O2", "O3"), default="O2", help="default: O2")
    parser.add_argument("--dropout", type=float, default=0.0, help="default: 0; the two runs draw different masks")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    parser.set_defaults(**(FINE_TUNING_DEFAULTS if parser.parse_args(arguments).model else SMALL_GPT_DEFAULTS))
    options = parser.parse_args(arguments)

    if options.steps < 1 or options.batch_size < 1 or options.length < 2:
        parser.error("--steps and --batch-size must be at least 1, and --length at least 2")
    if not 0 < options.learning_rate < float("inf"):
        parser.error("--learning-rate must be a positive number")
    if not 0 <= options.dropout < 1:
        parser.error("--dropout must be at least 0 and below 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no CUDA device")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    transformers.logging.set_verbosity_error()
    # transformers imports torchao if it is there, and that logs deprecations.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    try:
        print("\n" + report(*compare(options)))
    except (InputError, ampc.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
