"""The back end of `torch.compile(model, backend="ampc")`. See docs/torch-compile.md."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ampc import _torch_private
from ampc._dynamo import loops, modules, recurrent, report, scope, scripted
from ampc._dynamo.normalize import Switches
from ampc._dynamo.options import Options
from ampc._dynamo.program import Program
from ampc._region.region import is_recomputing

_REMEMBERED_CHANGES = 1024


class _Nesting:
    """Whether the calls of one function are within a `torch.autocast` block, be it enabled or not.

    Activation checkpointing recomputes within such a block either way. So a recomputation looks up what held when
    autograd made the node that asks for it.
    """

    def __init__(self) -> None:
        # An entry for each call whose answer differed from the call before: its first autograd node, and the answer.
        self._changes: deque[tuple[int, bool]] = deque(maxlen=_REMEMBERED_CHANGES)

    def holds(self) -> bool:
        if self._changes and is_recomputing() and (asking := _torch_private.autograd.running_node_number()) is not None:
            return next((was for first, was in reversed(self._changes) if first <= asking), self._changes[0][1])
        is_nested = _torch_private.autograd.is_within_autocast()
        if not self._changes or self._changes[-1][1] != is_nested:
            # Within a reentrant checkpoint, the node that will ask for the recomputation exists already.
            first = _torch_private.autograd.next_node_number() - _torch_private.autograd.is_within_custom_function()
            self._changes.append((first, is_nested))
        return is_nested


# Keyed by function, not by graph: a reentrant checkpoint runs one graph without gradients and recomputes with another.
_nestings: defaultdict[object, _Nesting] = defaultdict(_Nesting)


class _Variants:
    """A graph's programs for calls within an autocast block and outside any.

    Options that name a type must not apply within `autocast(enabled=False)`. Dynamo treats that as no autocast, and
    reuses one graph for both, so the choice is made in each call.
    """

    def __init__(self, module: GraphModule, options: Options, nesting: _Nesting) -> None:
        self._module, self._options, self._nesting = module, options, nesting
        self._programs: dict[bool, Program] = {}

    def _program(self, is_nested: bool, inputs: Sequence[Any]) -> Program:
        switches = Switches.current()
        is_outside = self._options.overrides and not is_nested
        with (
            dataclasses.replace(switches, nesting=0 if is_outside else switches.nesting).applied(),
            _torch_private.autograd.without_dispatch_modes(),
        ):
            return Program(self._module, self._options, inputs)

    def run(self, *inputs: Any) -> Any:
        is_nested = self._options.overrides and self._nesting.holds()
        if is_nested not in self._programs:
            with _torch_private.dynamo.tracing_lock():
                # Another thread may have made it meanwhile.
                if is_nested not in self._programs:
                    self._programs[is_nested] = self._program(is_nested, inputs)
        return self._programs[is_nested](*inputs)


class _Backend:
    __name__ = "ampc"

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        """`mode` chooses among Inductor's settings, and `name` labels PyTorch's logs. Neither has a use here."""
        share = _torch_private.dynamo.activation_memory_budget()
        parsed = dataclasses.replace(Options.parse(options), saved_share=share)
        if frame := _torch_private.dynamo.traced_frame():
            loops.skip_if_shapes_vary(frame)
        return _Variants(module, parsed, _nestings[frame and frame.code]).run

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        for part in (loops, modules, recurrent, report, scripted):
            part.forget()
        _nestings.clear()


backend = _Backend()
_torch_private.dynamo.surround_compiled_calls(backend, scope.running)
