"""The back end of `torch.compile(model, backend="ampc")`. See docs/torch-compile.md."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ampc import _torch_private
from ampc._dynamo import recurrent, report, scope
from ampc._dynamo.normalize import Switches
from ampc._dynamo.options import Options
from ampc._dynamo.program import Program
from ampc._region import is_recomputing
from ampc._settings import require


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
        """`name` is `torch.compile`'s label for PyTorch's own logs."""
        require(mode is None, "mode", "left out with the ampc back end", mode)
        parsed = Options.parse(options)
        # Dynamo does not tell a call within `autocast(enabled=False)` from one outside any autocast.
        programs: dict[bool, Program] = {}

        def run(*inputs: Any) -> Any:
            is_nested = Switches.current().nesting > 0
            if is_recomputing() and list(programs) == [False]:
                # Activation checkpointing opens a disabled autocast where the first pass had none.
                is_nested = False
            if is_nested not in programs:
                with _torch_private.tracing_lock():
                    # Another thread may have made it meanwhile.
                    programs[is_nested] = programs.get(is_nested) or Program(module, parsed)
            return programs[is_nested](*inputs)

        return run

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        report.forget()
        recurrent.forget()


backend = _Backend()
_torch_private.surround_compiled_calls(backend, scope.running)
