"""Ops, the dispatcher's modes and autograd."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._guards import Source
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

# Unlike `torch.set_grad_enabled`, this makes no context manager.
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled
# Returns the new running statistics, where `batch_norm` writes them.
functional_batch_norm: Callable[..., list[Tensor]] = torch.ops.aten._native_batch_norm_legit_functional
# Fails unless a tensor of one element is true, without reading it on the host.
assert_async: Callable[[Tensor, str], None] = torch._assert_async
has_function_mode: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
without_dispatch_modes: Callable[[], contextlib.AbstractContextManager[object]] = _disable_current_modes
without_function_modes: Callable[[], contextlib.AbstractContextManager[object]] = torch._C.DisableTorchFunction


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Takes all modes off their stacks, so that others can be entered."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(stack):
            torch._C._push_on_torch_function_stack(mode)


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """PyTorch's spelling of an op in simpler ones. It was written for values, and may have another gradient."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


@contextlib.contextmanager
def heeding_lazy_signs() -> Iterator[None]:
    """Surrounds a dispatch mode's call of an op. Without it, a kernel such as `pinv`'s loses its own `conj` calls."""
    excluding, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with excluding(keys.Conjugate, False), excluding(keys.Negative, False):
        yield


def python_kernels() -> contextlib.AbstractContextManager[object]:
    """Within this, an op runs its Python form if it has one."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def schema_of(op: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = op._schema
    return schema


@functools.cache
def is_cast_by_autocast(op: Any, device_type: str) -> bool:
    key = "AutocastCUDA" if device_type == "cuda" else "AutocastCPU"
    return op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def has_saved_tensors_hooks() -> bool:
    return _saved_tensors_hooks(False) is not None


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_within_custom_function() -> bool:
    """Whether the `forward` of a custom autograd function is running.

    `apply` leaves no Python frame from PyTorch 2.14. But unlike `no_grad`, it turns forward-mode gradients off too.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def fill_context(ctx: Any, attributes: Mapping[str, Any]) -> None:
    """Gives a custom Function's context another's attributes. Its `custom_bwd` runs in f32, as all between pieces."""
    for name, value in attributes.items():
        if name == "to_save":
            ctx.save_for_backward(*value)
        elif name not in ("needs_input_grad", "output_grad_dtypes"):
            setattr(ctx, name, False if name == "_fwd_used_autocast" else value)


def noticing_custom_functions() -> contextlib.AbstractContextManager[object]:
    """Within this, `is_within_custom_function` ignores any that had begun before."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def incoming_gradient_types(node: Any) -> list[torch.dtype]:
    """The types of the gradients that a node of autograd's graph takes."""
    return [gradient.dtype for gradient in node._input_metadata]


@dataclass(frozen=True)
class NamedSource(Source):
    """Where a symbolic size comes from. Some releases of PyTorch ask for the template, and others for the name."""

    label: str

    @property
    def _name_template(self) -> str:
        return self.label

    @property
    def name(self) -> str:
        return self.label


# Gives a tensor's two tables of hooks, each of which may be None.
gradient_hooks: Callable[[Tensor], tuple[Any, Any]] = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def marked_dynamic(tensor: Tensor) -> list[int]:
    """The dimensions given to `torch._dynamo.mark_dynamic` or `maybe_mark_dynamic`."""
    marks = "_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices"
    return [dim % tensor.dim() for mark in marks for dim in getattr(tensor, mark, ())]


def below_autograd() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = torch._C._AutoDispatchBelowADInplaceOrView()
    return guard


_mode_count, _saved_tensors_hooks = (
    torch._C._len_torch_dispatch_stack,
    torch._C._autograd._top_saved_tensors_default_hooks,
)


def _has_foreign_mode() -> bool:
    return any(not type(mode).__module__.startswith("ampc.") for mode in _get_current_dispatch_mode_stack())


def is_observed() -> bool:
    """Whether a dispatch mode, or hooks for saved tensors, would see an op that ran now. Our own modes do not count."""
    hooks = _saved_tensors_hooks(False)
    return (hooks is not None and hooks[1] is not _unpack_plainly) or (_mode_count() > 0 and _has_foreign_mode())


def is_traced_or_transformed() -> bool:
    """Whether a tracer, an exporter, a dispatch mode, `torch.func` or forward-mode differentiation follows the ops."""
    return (
        torch._C._get_tracing_state() is not None
        # This also holds while a trace is checked.
        or torch.jit._trace._trace_module_map is not None
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (_mode_count() > 0 and _has_foreign_mode())
    )


def _unpack_plainly(saved: Tensor) -> Tensor:
    return saved


@contextlib.contextmanager
def _without_observers() -> Iterator[None]:
    with _disable_current_modes(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _unpack_plainly):
        yield


def without_saving_hooks() -> contextlib.AbstractContextManager[None]:
    if not has_saved_tensors_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _unpack_plainly)


def unobserved() -> contextlib.AbstractContextManager[None]:
    return _without_observers() if is_observed() else contextlib.nullcontext()


def autocast_depth() -> int:
    """How many `torch.autocast` regions are open, whatever they have set."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def is_within_autocast() -> bool:
    return autocast_depth() > 0


def is_in_backward_pass() -> bool:
    return current_backward_pass() != -1


# These are about the running backward pass.
current_backward_pass: Callable[[], int] = torch._C._current_graph_task_id
backward_pass_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
after_backward_pass: Callable[[Any], None] = torch.autograd.Variable._execution_engine.queue_callback


def backward_pass_has_inputs() -> bool:
    """As one of `autograd.grad` has, which may ask for the gradient of any tensor."""
    return not torch.autograd._is_checkpoint_valid()


def hook_table(tensor: Tensor) -> Mapping[int, object]:
    """The table that `register_hook` adds to, which outlives the tensor."""
    tensor.register_hook(Tensor.detach).remove()
    return tensor._backward_hooks  # type: ignore[return-value]
