"""The back end of `torch.compile(model, backend="ampc")`. See docs/torch-compile.md."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ampc import _torch_private
from ampc._dynamo import recurrent, report, scope
from ampc._dynamo.options import Options
from ampc._dynamo.program import Program
from ampc._region import is_recomputing

_REMEMBERED_CHANGES = 1024


class _Variants:
    """The programs of one graph.

    Options that name a type do not apply within `autocast(enabled=False)`, which Dynamo does not tell from no autocast.
    Nor does activation checkpointing: it recomputes within such a block either way. So the recomputation looks up what
    held when autograd made the node that asks for it.
    """

    def __init__(self, module: GraphModule, options: Options) -> None:
        self._module, self._options = module, options
        self._programs: dict[bool, Program] = {}
        # Each time that a call differed from the one before: the number of its first node, and whether it was nested.
        self._changes: deque[tuple[int, bool]] = deque(maxlen=_REMEMBERED_CHANGES)

    def _is_nested(self) -> bool:
        if self._changes and is_recomputing() and (asking := _torch_private.running_node_number()) is not None:
            return next((was for first, was in reversed(self._changes) if first <= asking), self._changes[0][1])
        is_nested = _torch_private.is_within_autocast()
        if not self._changes or self._changes[-1][1] != is_nested:
            # A reentrant checkpoint has made its node already.
            first = _torch_private.next_node_number() - _torch_private.is_within_custom_function()
            self._changes.append((first, is_nested))
        return is_nested

    def run(self, *inputs: Any) -> Any:
        is_nested = self._options.overrides and self._is_nested()
        if is_nested not in self._programs:
            with _torch_private.tracing_lock():
                # Another thread may have made it meanwhile.
                if is_nested not in self._programs:
                    self._programs[is_nested] = Program(self._module, self._options, inputs)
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
        return _Variants(module, Options.parse(options)).run

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        report.forget()
        recurrent.forget()


backend = _Backend()
_torch_private.surround_compiled_calls(backend, scope.running)
