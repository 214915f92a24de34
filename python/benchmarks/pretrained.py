"""Counts what stays in 16 bits when pretrained models train: `python -m benchmarks.pretrained`.

Each model takes one step, which probes its batch. The text is the GPL, and the images are Fashion-MNIST's.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import ampc
from benchmarks import fashion, fidelity

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
_TEXT, _IMAGES = Path("/usr/share/common-licenses/GPL-3"), Path("/usr/share/datasets/fashion-mnist")
_ROWS = 2
Trial = tuple[nn.Module, dict[str, Any]]


def _tokens(name: str) -> dict[str, Tensor]:
    """A padded batch."""
    tokenizer, words = transformers.AutoTokenizer.from_pretrained(name), _TEXT.read_text().split()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    sentences = [" ".join(words[500 * row :][: 100 - 30 * row]) for row in range(_ROWS)]
    return dict(tokenizer(sentences, padding=True, return_tensors="pt"))


def causal_lm(name: str) -> Trial:
    batch, model = _tokens(name), transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def text_classifier(name: str) -> Trial:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, {**_tokens(name), "labels": torch.arange(_ROWS) % 2}


def image_classifier(name: str) -> Trial:
    images, labels = (part[: 2 * _ROWS] for part in fashion.read(_IMAGES, "t10k"))
    pixels = F.interpolate(images, 224, mode="bilinear").expand(-1, 3, -1, -1).contiguous()
    return transformers.AutoModelForImageClassification.from_pretrained(name), {
        "pixel_values": pixels,
        "labels": labels,
    }


def transcriber(_: str) -> Trial:
    task = fidelity.whisper(_TEXT.read_text(), 1, _ROWS)
    ((features, labels),) = task.batches
    return task.model, {"input_features": features, "labels": labels, "use_cache": False}


MODELS: dict[str, Callable[[str], Trial]] = {
    "distilbert/distilgpt2": causal_lm,
    "HuggingFaceTB/SmolLM2-135M-Instruct": causal_lm,
    "google-bert/bert-base-uncased": text_classifier,
    "google/vit-base-patch16-224": image_classifier,
    "microsoft/resnet-50": image_classifier,
    "openai/whisper-tiny": transcriber,
}


def describe_step(model: nn.Module, batch: dict[str, Any], dtype: torch.dtype, lists_repairs: bool) -> str:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    step = ampc.compile_step(lambda model, batch: model(**batch).loss, model.train(), optimizer, dtype=dtype)
    with warnings.catch_warnings(action="ignore", category=ampc.OverflowWarning):
        step(batch)
    for event in step.overflows if lists_repairs else ():
        print(event)
    return f"{step.explain(quiet=True).narrow_share:.1%}, {len(step.state_dict()['repairs'])}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--dtypes", nargs="*", choices=list(_DTYPES), default=list(_DTYPES))
    parser.add_argument("--verbose", action="store_true", help="list each repair")
    options = parser.parse_args()
    print(f"| 16-bit FLOPs, and repairs | {' | '.join(options.dtypes)} |\n|---|" + "---:|" * len(options.dtypes))
    for name in options.models:
        torch.manual_seed(0)
        model, batch = MODELS[name](name)
        cells = [describe_step(model, batch, _DTYPES[dtype], options.verbose) for dtype in options.dtypes]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
