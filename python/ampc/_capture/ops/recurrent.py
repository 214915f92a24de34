"""One direction of one recurrent layer. `_capture/recurrent.py` spells PyTorch's modules with it."""

from collections.abc import Sequence

from ampc._capture.ir import text
from ampc._capture.ir.value import Value, emit_several
from ampc._capture.ops.table import rule


@rule("ampc.rnn")
def _layer(
    cell: str,
    x: Value,
    states: Sequence[Value],
    input_weight: Value,
    hidden_weight: Value,
    input_bias: Value | None,
    hidden_bias: Value | None,
    projection: Value | None,
    lengths: Value | None,
    reverse: bool,
) -> tuple[Value, ...]:
    options = {"projection": projection, "input_bias": input_bias, "hidden_bias": hidden_bias}
    given = {name: value for name, value in options.items() if value is not None}
    operands = [x, input_weight, hidden_weight, *given.values(), *states, *([] if lengths is None else [lengths])]
    body = (
        f"amp.rnn {cell} {x}, {input_weight}, {hidden_weight}{''.join(f' {name} {y}' for name, y in given.items())}"
        f" from ({', '.join(state.name for state in states)}){'' if lengths is None else f' lengths {lengths}'}"
        f"{text.attributes({'reverse': reverse, 'pinned': x.graph.site.pinned})}"
        f" : ({', '.join(operand.type for operand in operands)}) -> ({{type}})"
    )
    return emit_several(body, operands, [x.resized(2, states[0].shape[1]), *(state.shape for state in states)])
