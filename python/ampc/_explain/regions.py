"""`ampc.explain`, for `torch.compile`, `ampc.amp` and `compile_forward`, which have no step object to ask."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ampc._errors import error_at_user_line, frames, is_users
from ampc._explain.explanation import Explanation, shown
from ampc._explain.facts import Facts, Histogram, read_histograms
from ampc._explain.words import counted
from ampc._lazy.flops import FlopCounter
from ampc._lazy.pieces import matrix_flops
from ampc._region.watch import PROCESS, Call, overflows
from ampc._torch_private.autograd import is_in_backward_pass


class _Recorder:
    def __init__(self) -> None:
        # The latest measurement of each program with each set of weights, in the order in which they first ran.
        self.flops = 0
        self.histograms: dict[tuple[str, str, tuple[int, ...]], list[Histogram]] = {}

    def __call__(self, call: Call, gradients: Sequence[Tensor | None]) -> None:
        program = call.passes.program
        self.flops += 0 if gradients or is_in_backward_pass() else matrix_flops(program)
        weights = tuple(x.data_ptr() for x in call.inputs if isinstance(x, nn.Parameter))
        self.histograms[program.source, program.options, weights] = read_histograms(
            call.passes.measure(call.inputs, call.seed, gradients)
        )


class _FlopsByLine(FlopCounter):
    def __init__(self) -> None:
        super().__init__()
        self.lines: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self.flops
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if self.flops > before:
            places = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames())
            # The code that PyTorch generates for a graph has a name like "<eval_with_key>.3".
            lines = (f"{file}:{line}" for file, line in places if is_users(file) and not file.startswith("<eval"))
            self.lines[next(lines, "an unknown line")] += self.flops - before
        return result


def explain(function: Callable[..., Any], *arguments: Any, quiet: bool = False, full: bool = False) -> Explanation:
    """Calls the function once, and explains all that it ran under `torch.compile`, `ampc.amp` or `compile_forward`.

    It prints two screens at most, or with `full` every layer and kernel, or with `quiet` nothing. The page has
    gradients if the function runs the backward pass too.
    """
    recorder, outer = _Recorder(), PROCESS.observer
    PROCESS.observer = recorder
    try:
        with _FlopsByLine() as in_pytorch:
            function(*arguments)
    finally:
        PROCESS.observer = outer
    if not recorder.histograms:
        raise error_at_user_line("the function ran no region of ampc's. For a compiled step, call step.explain()")
    title = f"ampc: {counted(len(recorder.histograms), 'compiled piece')}"
    facts = Facts(title, overflows=overflows(), flops_in_pytorch=in_pytorch.lines)
    facts.compiled_share = 1 - in_pytorch.flops / (in_pytorch.flops + recorder.flops or 1)
    facts.add_programs((source, options) for source, options, _ in recorder.histograms)
    histograms = [histogram for each in recorder.histograms.values() for histogram in each]
    return shown(Explanation(facts, lambda: histograms, full), quiet)
