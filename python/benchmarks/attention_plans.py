"""What a mask, a second shape and attention dropout cost on CUDA, by the plans: `python -m benchmarks.attention_plans`.

Each step is in bf16, with AdamW and clipping. It is recorded and compiled as `compile_step` would, but never run.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import ampc
from ampc._capture.cache import shapes_of
from ampc._errors import Error
from ampc._step import loop as _loop
from ampc._step.whole import Planned, kept_bases, obstacle
from benchmarks.plans import TARGET, Counts
from benchmarks.results import markdown
from benchmarks.stock import llama_config, model_loss, next_token_labels, padded_tokens
from benchmarks.workloads import adamw


@dataclass(frozen=True)
class Subject:
    make_config: Callable[..., Any]
    make_model: Callable[[Any], nn.Module]
    # The configuration's name for the rate of attention dropout.
    dropout_option: str
    rows: int
    steps: int
    is_classifier: bool = False


SUBJECTS = {
    "gpt2": Subject(transformers.GPT2Config, transformers.GPT2LMHeadModel, "attn_pdrop", 16, 1024),
    "bert": Subject(
        transformers.BertConfig,
        transformers.BertForSequenceClassification,
        "attention_probs_dropout_prob",
        32,
        512,
        is_classifier=True,
    ),
    "llama": Subject(llama_config, transformers.LlamaForCausalLM, "attention_dropout", 4, 2048),
}


@dataclass(frozen=True)
class Form:
    is_padded: bool = False
    dropout: float = 0.0
    # How many rows and positions a second batch lacks. The program that it brings is planned at the first's sizes.
    second_lacks: tuple[int, int] | None = None
    # The same number of tokens, in rows that are so many times as long.
    stretch: int = 1


FORMS = {
    "plain": Form(),
    "padded": Form(is_padded=True),
    "short-batch": Form(second_lacks=(1, 0)),
    "new-length": Form(second_lacks=(1, 8)),
    "padded-new-length": Form(is_padded=True, second_lacks=(1, 8)),
    "dropout": Form(dropout=0.1),
    "padded-dropout": Form(is_padded=True, dropout=0.1),
    "padded-long": Form(is_padded=True, stretch=2),
}


class UnwrittenWeights(TorchFunctionMode):
    """Skips the initialisation of parameters, whose pages then take no memory. A plan does not depend on them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


def _batch(subject: Subject, vocab: int, is_padded: bool) -> tuple[Tensor, ...]:
    tokens, mask = padded_tokens(vocab, subject.rows, subject.steps)
    labels = torch.randint(2, (subject.rows,)) if subject.is_classifier else next_token_labels(tokens, mask)
    return (tokens, labels, mask) if is_padded else (tokens, labels)


def planned(loop: _loop.Loop, batch: tuple[Tensor, ...]) -> Planned:
    """What a call of the step does, up to the launch."""
    call = loop.new_call()
    with call.changing_nothing():
        loop.record(call, batch)
        found = obstacle(call) or call.recorder.cause or loop.plan(call, kept_bases(call))[0]
    if isinstance(found, Error):
        raise found
    return found


def module_of(subject: Subject, form: Form, layers: int | None = None) -> tuple[str, str]:
    """The step's text, and the pipeline's options for it."""
    subject = replace(subject, rows=subject.rows // form.stretch, steps=subject.steps * form.stretch)
    changes = {subject.dropout_option: form.dropout} | ({"num_hidden_layers": layers} if layers else {})
    config = subject.make_config(use_cache=False, **changes)
    with UnwrittenWeights():
        model = subject.make_model(config).train()
    optimizer = adamw(model.parameters())
    with mock.patch.object(_loop, "target_of", return_value=TARGET):
        loop = ampc.compile_step(model_loss, model, optimizer, max_grad_norm=1.0, fullgraph=True)._loop
    first = latest = planned(loop, _batch(subject, config.vocab_size, form.is_padded))
    if form.second_lacks:
        rows, steps = form.second_lacks
        smaller = replace(subject, rows=subject.rows - rows, steps=subject.steps - steps)
        latest = planned(loop, _batch(smaller, config.vocab_size, form.is_padded))
    trace, shapes = latest.plan.trace, shapes_of(first.loose)
    if not trace.conditions.admit(shapes):
        raise Error("the second shape's program does not serve the first shape, so their plans cannot be compared")
    return trace.source, loop.options + trace.conditions.option(shapes)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention_plans", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(SUBJECTS), default=list(SUBJECTS))
    parser.add_argument("--forms", nargs="+", choices=list(FORMS), default=list(FORMS), help="beside the plain one")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="writes each module, under a line with its options")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    transformers.logging.set_verbosity_error()
    rows = [("", "form", "batch", "attention calls", "arena, GB", "ratio", "GB moved", "ratio")]
    for name in arguments.models:
        subject, counted = SUBJECTS[name], dict[str, Counts]()
        for form_name in dict.fromkeys(("plain", *arguments.forms)):
            form = FORMS[form_name]
            # GPT-2 and BERT have learned no positions beyond their length.
            if subject.steps * form.stretch > subject.make_config().max_position_embeddings:
                continue
            source, options = module_of(subject, form, arguments.layers)
            if arguments.save:
                arguments.save.mkdir(parents=True, exist_ok=True)
                (arguments.save / f"{name}-{form_name}.mlir").write_text(f"// {options}\n{source}", encoding="utf-8")
            counts = counted[form_name] = Counts.of(source, options)
            plain, shape = counted["plain"], f"{subject.rows // form.stretch}x{subject.steps * form.stretch}"
            arena = f"{counts.arena / 1e9:.2f}", f"{counts.arena / plain.arena:.2f}"
            moved = f"{counts.moved / 1e9:.1f}", f"{counts.moved / plain.moved:.2f}"
            rows.append((f"`{name}`", form_name, shape, str(counts.attention_calls), *arena, *moved))
    print(markdown(rows))


if __name__ == "__main__":
    main()
