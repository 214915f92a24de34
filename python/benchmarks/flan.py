"""Fine-tunes FLAN-T5, whose activations are beyond f16, in fp32, with `torch.amp` and with ampc.

The task is to finish a sentence of a text. Run it as `python -m benchmarks.flan`.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import ampc
from examples.corpus import InputError, make_batches, read_text

ROWS, PROMPT, ANSWER, RATE = 4, 24, 8, 1e-4
# Takes a batch. Gives its loss, and whether the update was skipped.
Trainer = Callable[[Tensor], tuple[float, bool]]


def loss_fn(model: nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=tokens[:, :PROMPT], labels=tokens[:, PROMPT:].contiguous(), use_cache=False).loss
    return loss


def eager_trainer(model: nn.Module, is_mixed: bool) -> Trainer:
    kind = next(model.parameters()).device.type
    optimizer, scaler = torch.optim.AdamW(model.parameters(), RATE), torch.amp.GradScaler(kind, enabled=is_mixed)

    def train(tokens: Tensor) -> tuple[float, bool]:
        optimizer.zero_grad()
        with torch.autocast(kind, torch.float16, enabled=is_mixed):
            loss = loss_fn(model, tokens)
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item(), scaler.get_scale() < scale

    return train


def print_row(name: str, model: nn.Module, train: Trainer, batches: Any) -> None:
    start = time.monotonic()
    losses, skips = zip(*map(train, batches.training), strict=True)
    with torch.no_grad():
        held_out = loss_fn(model, batches.held_out).item()
    last = statistics.fmean(losses[-max(len(losses) // 10, 1) :])
    cells = f"{losses[0]:.4f} | {last:.4f} | {held_out:.4f} | {sum(skips)} | {time.monotonic() - start:.0f}"
    print(f"| {name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flan", description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--modes", nargs="+", choices=["fp32", "torch.amp", "ampc"], default=["fp32", "torch.amp", "ampc"]
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="save ampc's explanation as this page")
    options = parser.parse_args()

    torch.manual_seed(0)
    try:
        tokens = AutoTokenizer.from_pretrained(options.model)(read_text(options.text), verbose=False).input_ids
        batches = make_batches(torch.tensor(tokens, device=options.device), options.steps, ROWS, PROMPT + ANSWER)
    except InputError as error:
        parser.error(str(error))
    # It loads with dropout off, so that all modes do the same work.
    pretrained = AutoModelForSeq2SeqLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    with torch.no_grad():
        print(f"The held-out loss starts at {loss_fn(pretrained, batches.held_out).item():.4f}.")
    print("| | first loss | training loss | held-out loss | steps skipped | seconds |\n|---|---:|---:|---:|---:|---:|")
    for mode in options.modes:
        model = copy.deepcopy(pretrained)
        if mode != "ampc":
            print_row(mode, model, eager_trainer(model, mode == "torch.amp"), batches)
            continue
        step = ampc.compile_step(loss_fn, model, torch.optim.AdamW(model.parameters(), RATE), dtype=torch.float16)

        def train(tokens: Tensor, step: ampc.Step = step) -> tuple[float, bool]:
            result = step(tokens)
            return float(result.loss), result.skipped

        print_row(mode, model, train, batches)
        report = step.explain(quiet=True)
        print(*step.overflows, f"{report.narrow_share:.1%} of the matrix FLOPs are 16-bit.", sep="\n")
        print(
            *(f"{op.module}: {op.operand_type}, {op.reason}" for op in report.matrix_ops if op.result_type == "f32"),
            sep="\n",
        )
        if options.report:
            report.save(options.report)


if __name__ == "__main__":
    main()
