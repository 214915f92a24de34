"""`ampc.explain`, for the models whose regions no object of the user's leads to."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ampc._errors import error_at_user_line
from ampc._explain.explanation import Explanation, shown
from ampc._explain.facts import Facts, Spread, read_spreads
from ampc._lazy.flops import FlopCounter
from ampc._lazy.pieces import matrix_flops
from ampc._region_watch import PROCESS, Call, overflows
from ampc._torch_private import is_in_backward_pass


class _Recorder:
    def __init__(self) -> None:
        # The latest measurement of each program with each set of weights, in the order in which they first ran.
        self.flops = 0
        self.spreads: dict[tuple[str, str, tuple[int, ...]], list[Spread]] = {}

    def __call__(self, call: Call, gradients: Sequence[Tensor | None]) -> None:
        program = call.passes.program
        self.flops += 0 if gradients or is_in_backward_pass() else matrix_flops(program)
        weights = tuple(x.data_ptr() for x in call.inputs if isinstance(x, nn.Parameter))
        self.spreads[program.source, program.options, weights] = read_spreads(
            call.passes.measure(call.inputs, call.seed, gradients)
        )


def explain(function: Callable[..., Any], *arguments: Any, quiet: bool = False) -> Explanation:
    """Calls the function once, and explains all that it ran under `torch.compile`, `ampc.amp` or `compile_forward`.

    It prints the explanation unless `quiet`. The page has gradients if the function runs the backward pass too.
    """
    recorder, outer = _Recorder(), PROCESS.observer
    PROCESS.observer = recorder
    try:
        with FlopCounter() as in_pytorch:
            function(*arguments)
    finally:
        PROCESS.observer = outer
    if not recorder.spreads:
        raise error_at_user_line("the function ran no region of ampc's. For a compiled step, call step.explain()")
    count = len(recorder.spreads)
    facts = Facts(f"ampc: {count} compiled piece{'s' * (count > 1)}", overflows=overflows())
    facts.compiled_share = 1 - in_pytorch.flops / (in_pytorch.flops + recorder.flops or 1)
    for source, options, _ in recorder.spreads:
        facts.add_program(source, options)
    spreads = [spread for each in recorder.spreads.values() for spread in each]
    return shown(Explanation(facts, lambda: spreads), quiet)
