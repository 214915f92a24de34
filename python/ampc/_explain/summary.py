"""What the text and the page both begin with: the main figures, and what to act on."""

from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

from ampc._explain.facts import Command, Facts, MatrixOp, grouped
from ampc._explain.words import counted, family, folded, percent, size, without_folders
from ampc._overflows.overflow import Cause

# Below this share of the matrix FLOPs, ops that stay in f32 cost too little to ask for attention.
_NOTABLE_SHARE = 0.01
_PLACES_NAMED, _REASONS_NAMED = 3, 2
_PINNED = "pinned to f32"
# How the remedy of each repair begins.
_REPAIRS = "widened", "gave", "lowered", "returned"
_ADVICE = {
    Cause.FP32: "Precision is not the cause: look at the data and the model",
    Cause.UNDECIDED: "step.check(*batch) may show more, and bfloat16 has f32's range",
}


class Figure(NamedTuple):
    """One line of the summary. `value` and `rest` read as one sentence, with `value` emphasised."""

    label: str
    value: str
    rest: str


def _compiled(facts: Facts) -> Figure:
    shape = f"in {counted(facts.program_count, 'piece')}"
    if facts.has_update:
        shape = "in pieces, of which the last is described here" if facts.cause else "as one program"
    if facts.compiled_share == 1 and not facts.matrix_ops:
        return Figure("Compiled", "100%", f"{shape}, with no matrix op")
    rest = "" if facts.compiled_share == 1 else ". PyTorch ran the rest"
    return Figure("Compiled", percent(facts.compiled_share), f"of the matrix FLOPs, {shape}{rest}")


def _memory(facts: Facts) -> Figure:
    mixed, wide = sum(part.bytes for part in facts.memory), sum(part.fp32_bytes for part in facts.memory)
    if not facts.has_update:
        return Figure(
            "Memory", size(mixed), f"against {size(wide)} in fp32, for the pieces' activations and 16-bit weights alone"
        )
    arena = facts.memory[0]
    activations = f"Activations and gradients: {size(arena.bytes)} against {size(arena.fp32_bytes)}"
    return Figure("Memory", size(mixed), f"against {size(wide)} in fp32. {activations}")


def _peak(facts: Facts) -> Figure:
    total, gradients = sum(x.bytes for x in facts.peak), sum(x.bytes for x in facts.peak if x.is_gradient)
    parts = f"{size(total - gradients)} of activations and {size(gradients)} of gradients"
    return Figure("Peak", size(total), f"are alive: {parts}")


def _recomputed(facts: Facts) -> Figure:
    def added(work: Callable[[Command], int]) -> str:
        repeated = sum(map(work, facts.recomputed))
        return percent(repeated / (sum(map(work, facts.commands)) - repeated or 1))

    costs = f"{added(attrgetter('flops'))} more matrix FLOPs and {added(attrgetter('bytes'))} more bytes moved"
    return Figure("Repeated", counted(len(facts.recomputed), "command"), f"to save memory, for {costs}")


def figures_of(facts: Facts) -> list[Figure]:
    figures = [_compiled(facts)]
    if ops := facts.matrix_ops:
        narrow = f"{sum(op.operand_type != 'f32' for op in ops)} of {counted(len(ops), 'matrix op')}"
        figures.append(Figure("16-bit", percent(facts.narrow_share), f"of the compiled matrix FLOPs, in {narrow}"))
    if large := [op for op in facts.matrix_ops if op.fp8]:
        taken = f"{sum(op.fp8 != 'off' for op in large)} of {counted(len(large), 'product')} that could take it"
        figures.append(Figure("FP8", percent(facts.fp8_share), f"of the compiled matrix FLOPs, in {taken}"))
    if facts.memory:
        figures.append(_memory(facts))
    if facts.peak:
        figures.append(_peak(facts))
    if facts.recomputed:
        figures.append(_recomputed(facts))
    if facts.marks:
        skips = f"{sum(mark.skipped for mark in facts.marks)} of {facts.calls - facts.marks[0].step}"
        scale = facts.marks[-1].scale
        figures.append(Figure("Skipped", skips, "steps" + f". The latest had loss scale {scale:g}" * (scale != 1)))
    return figures


def _listed(names: list[str]) -> str:
    more = len(names) - _PLACES_NAMED
    return ", ".join(names[:_PLACES_NAMED]) + (f" and {more} more" if more > 0 else "")


def _left_to_pytorch(facts: Facts) -> Iterator[str]:
    if facts.cause:
        yield f"The step is cut into pieces, which costs speed. One cause is at {facts.cause}"
    if total := facts.flops_in_pytorch.total():
        outside = 1 - facts.compiled_share
        places = [f"{line} ({percent(outside * n / total)})" for line, n in facts.flops_in_pytorch.most_common()]
        yield (
            f"PyTorch ran matrix ops at {_listed(places)}. "
            "Either they lie outside what you compiled, or a FallbackWarning of the first call gave the reason"
        )


def _modules(ops: list[MatrixOp]) -> str:
    families = grouped(ops, lambda op: family(op.module) if op.module else op.source)
    return _listed([folded(op.module for op in each) or each[0].source for each in families])


def _left_in_f32(facts: Facts) -> Iterator[str]:
    wide = [op for op in facts.matrix_ops if op.operand_type == "f32"]
    if wide and facts.is_at_o0:
        yield 'O0 keeps everything in f32. opt_level="O2" gives 16 bits'
        return
    total = sum(op.flops for op in facts.matrix_ops) or 1
    reasons = sorted(grouped(wide, lambda op: op.reason), key=lambda ops: -sum(op.flops for op in ops))
    for ops in reasons[:_REASONS_NAMED]:
        if (share := sum(op.flops for op in ops) / total) >= _NOTABLE_SHARE:
            reason = ops[0].reason + ", by precision= or by a region with autocast off" * (ops[0].reason == _PINNED)
            yield f"{percent(share)} of the compiled matrix FLOPs stay in f32, in {_modules(ops)}: {reason}"


def _not_finite(facts: Facts) -> Iterator[str]:
    """Advice on the values that were not finite. Repairs and back-offs are left out, as they need no action."""
    unmended = [
        event
        for event in facts.overflows
        if not event.remedy.startswith(_REPAIRS) and (event.cause is not Cause.GRADIENT or "widen" in event.remedy)
    ]
    places = Counter((event.cause, event.place if event.op else "a value") for event in unmended)
    for (cause, place), times in places.most_common(_REASONS_NAMED):
        advice = _ADVICE.get(cause, "It overflows 16 bits: keep it in f32 with precision=, or use bfloat16")
        yield f"NaN or infinity in {place}, {counted(times, 'time')}. {advice}"


def actions_of(facts: Facts) -> list[str]:
    """What the user should act on, the most urgent first."""
    return [
        f"{without_folders(text)}." for make in (_not_finite, _left_to_pytorch, _left_in_f32) for text in make(facts)
    ]
