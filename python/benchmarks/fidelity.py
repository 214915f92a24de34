"""Fine-tunes pretrained models whose Python changes in every step, with ampc and in eager fp32, on the same draws.

Run it as `python -m benchmarks.fidelity`.
"""

import argparse
import copy
import random
import time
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


def whisper(text: str, steps: int) -> Task:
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
    for step in range(steps):
        sentence = " ".join(words[12 * step % len(words) :][:12])
        features = processor.feature_extractor(_as_tones(sentence), sampling_rate=_SAMPLE_RATE, return_tensors="pt")
        labels = processor.tokenizer(sentence, return_tensors="pt").input_ids[:, 1:33]
        batches.append((features.input_features, F.pad(labels, (0, 32 - labels.shape[1]), value=-100)))
    return Task(model.train(), lambda m, x, labels: m(x, labels=labels, use_cache=False).loss, batches, 1e-5)


def distilgpt2(text: str, steps: int) -> Task:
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

    batches = [(x,) for x in make_batches(torch.tensor(tokens), steps, 2, 64).training]
    return Task(nn.ModuleList([student, teacher]), loss_fn, batches, 5e-5, after_update)


TASKS = {"whisper": whisper, "distilgpt2": distilgpt2}


def train(task: Task, device: str, dtype: torch.dtype | None) -> tuple[Tensor, float, ampc.Step | None]:
    """Gives the losses, the seconds and the step. With no `dtype`, eager PyTorch trains."""
    model = task.model.to(device)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], task.rate)
    step = ampc.compile_step(task.loss_fn, model, optimizer, dtype=dtype, max_grad_norm=1.0) if dtype else None
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    losses, start = list[float](), time.monotonic()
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
    return torch.tensor(losses), time.monotonic() - start, step


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fidelity", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    try:
        text = read_text(options.text)
    except InputError as error:
        parser.error(str(error))
    print("| | eager's first and last loss | mean gap | largest gap | compiled share | seconds, and eager's |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in options.tasks:
        expected, eager_seconds, _ = train(TASKS[name](text, options.steps), options.device, None)
        found, seconds, step = train(TASKS[name](text, options.steps), options.device, torch.bfloat16)
        assert step is not None
        gaps, share = (found / expected - 1).abs(), step.explain(quiet=True).compiled_share
        cells = f"{gaps.mean():.2%} | {gaps.max():.2%} | {share:.0%} | {seconds:.0f}, {eager_seconds:.0f}"
        print(f"| {name} | {expected[0]:.4f}, {expected[-1]:.4f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
