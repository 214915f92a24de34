"""Fine-tunes SmolLM2 135M in bf16 and in FP8, on the same batches: `python -m benchmarks.fp8_tuning`.

The text is the licences that Debian keeps in one folder. The held-out loss is eager fp32's, with the trained weights.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import ampc
from benchmarks.results import markdown
from examples.corpus import Batches, InputError, make_batches, read_text

_MODEL, _LICENCES = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("/usr/share/common-licenses")
_RATE, _WARM_UP = 1e-4, 10
RECIPES: dict[str, dict[str, Any]] = {
    "bf16": {},
    "measured": {"fp8": 128},
    "plain": {"precision": {"*": torch.float8_e4m3fn}, "repair": False},
}


def _loss(model: nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss


def _held_out_loss(model: nn.Module, batches: Batches, device: str) -> float:
    with torch.no_grad():
        return float(torch.stack([_loss(model, rows.to(device)) for rows in batches.held_out.split(1)]).mean())


def _train(recipe: str, batches: Batches, device: str) -> tuple[str, ...]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    before = _held_out_loss(model.to(device).train(), batches, device)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, _WARM_UP, len(batches.training))
    step = ampc.compile_step(_loss, model, optimizer, max_grad_norm=1.0, scheduler=scheduler, **RECIPES[recipe])
    with warnings.catch_warnings(action="ignore", category=ampc.OverflowWarning):
        for tokens in batches.training:
            step(tokens.to(device))
    for event in step.overflows:
        print(f"{recipe}: {event}", flush=True)
    share, after = step.explain(quiet=True).fp8_share, _held_out_loss(model, batches, device)
    return recipe, f"{share:.1%}", str(len(step.state_dict()["repairs"])), f"{before:.4f}", f"{after:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_tuning", description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--texts", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    torch.manual_seed(0)
    try:
        text = "\n".join(map(read_text, options.texts or sorted({x.resolve() for x in _LICENCES.iterdir()})))
        batches = make_batches(torch.tensor(tokenizer(text, verbose=False).input_ids), options.steps, 2, 128, 32)
    except InputError as error:
        parser.error(str(error))
    rows = [_train(recipe, batches, options.device) for recipe in options.recipes]
    print(markdown([("", "matrix FLOPs in FP8", "repairs", "held-out loss before", "after"), *rows]))


if __name__ == "__main__":
    main()
