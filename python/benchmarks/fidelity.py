"""Fine-tunes pretrained models whose Python changes in every step, with ampc and in eager fp32, on the same draws.

Run it as `python -m benchmarks.fidelity`.
"""

import argparse
import copy
import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import ampc
from examples.corpus import InputError, make_batches, read_text

_SAMPLES_PER_LETTER, _SAMPLE_RATE = 1600, 16000


@dataclass
class Task:
    model: nn.Module
    loss_fn: Callable[..., Tensor]
    batches: Sequence[tuple[Tensor, ...]]
    rate: float
    # Runs after each update, and is told how many there have been.
    after_update: Callable[[int], None] = lambda _: None


def _as_tones(sentence: str) -> Any:
    pitches = np.repeat([200.0 + 20 * (ord(letter) % 128) for letter in sentence], _SAMPLES_PER_LETTER)
    return 0.1 * np.sin(2 * np.pi * np.cumsum(pitches) / _SAMPLE_RATE)


def whisper(text: str, steps: int, rows: int) -> Task:
    """With SpecAugment, which draws from NumPy, and layer drop. The speech is a tone for each letter."""
    name, words = "openai/whisper-tiny", text.split()
    settings = {
        "apply_spec_augment": True,
        "mask_feature_prob": 0.05,
        "encoder_layerdrop": 0.1,
        "decoder_layerdrop": 0.1,
    }
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32, **settings)
    processor, batches = transformers.AutoProcessor.from_pretrained(name), []
    for first in range(0, steps * rows, rows):
        sentences = [" ".join(words[12 * row % len(words) :][:12]) for row in range(first, first + rows)]
        sounds = [_as_tones(sentence) for sentence in sentences]
        features = processor.feature_extractor(sounds, sampling_rate=_SAMPLE_RATE, return_tensors="pt")
        tokens = processor.tokenizer(
            sentences, padding="max_length", max_length=33, truncation=True, return_tensors="pt"
        )
        batches.append((features.input_features, tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]))
    return Task(model.train(), lambda m, x, labels: m(x, labels=labels, use_cache=False).loss, batches, 1e-5)


def distilgpt2(text: str, steps: int, rows: int) -> Task:
    """With a teacher that is averaged through `.data`, and whose term in the loss is annealed."""
    name, weight = "distilbert/distilgpt2", 0.0
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    # It loads with dropout off, whose numbers would be the step's own.
    student = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    teacher = copy.deepcopy(student).requires_grad_(False)

    def loss_fn(_: nn.Module, x: Tensor) -> Tensor:
        output = student(input_ids=x, labels=x, use_cache=False)
        goal = teacher(input_ids=x, use_cache=False).logits.flatten(0, 1).softmax(-1)
        loss: Tensor = output.loss + weight * F.cross_entropy(output.logits.flatten(0, 1), goal)
        return loss

    def after_update(done: int) -> None:
        nonlocal weight
        weight = done / steps
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data.mul_(0.9).add_(fast.data, alpha=0.1)

    batches = [(x,) for x in make_batches(torch.tensor(tokens), steps, rows, 64).training]
    return Task(nn.ModuleList([student, teacher]), loss_fn, batches, 5e-5, after_update)


TASKS = {"whisper": whisper, "distilgpt2": distilgpt2}
# The default scale starts high and skips its first updates, after which no run could follow eager's step by step.
TYPES: dict[str, dict[str, Any]] = {"bf16": {}, "f16": {"dtype": torch.float16, "loss_scale": ampc.LossScale(init=512)}}


def train(make_task: Callable[[], Task], device: str, **options: Any) -> tuple[Tensor, ampc.Step | None]:
    """Gives the losses and the step, which takes the `options`. With none, eager PyTorch trains."""
    torch.manual_seed(0)
    task = make_task()
    model = task.model.to(device)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], task.rate)
    step = ampc.compile_step(task.loss_fn, model, optimizer, max_grad_norm=1.0, **options) if options else None
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    losses: list[float] = []
    for batch in ([x.to(device) for x in batch] for batch in task.batches):
        if step:
            loss = step(*batch).loss
        else:
            optimizer.zero_grad()
            loss = task.loss_fn(model, *batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        losses.append(loss.item())
        task.after_update(len(losses))
    return torch.tensor(losses), step


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fidelity", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--opt-level", choices=("O0", "O1", "O2", "O3"), default="O2")
    parser.add_argument("--dtype", choices=list(TYPES), default="bf16")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    try:
        text = read_text(options.text)
    except InputError as error:
        parser.error(str(error))
    transformers.logging.disable_progress_bar()
    print("| | eager's first and last loss | mean gap | largest gap | compiled share |")
    print("|---|---:|---:|---:|---:|")
    for name in options.tasks:
        make_task = functools.partial(TASKS[name], text, options.steps, options.batch_size)
        expected = train(make_task, options.device)[0]
        found, step = train(make_task, options.device, opt_level=options.opt_level, **TYPES[options.dtype])
        assert step is not None
        gaps, share = (found / expected - 1).abs(), step.explain(quiet=True).compiled_share
        cells = f"{expected[0]:.4f}, {expected[-1]:.4f} | {gaps.mean():.3%} | {gaps.max():.3%} | {share:.0%}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
