"""The tensors that recorded calls return. One that Python keeps turns into a real tensor, in place."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ampc import _torch_private
from ampc._capture.nested import map_tensors
from ampc._errors import error_at_user_line
from ampc._lazy.meta import Meta

if TYPE_CHECKING:
    from ampc._lazy.tape import Tape

_REMEDY = "Make the call within a torch.autograd.Function"
_NO_MEMORY = f"C++ code needs the memory of a tensor of the step, which ampc has yet to compute. {_REMEDY}"


def _announced(method: Callable[..., Any], stand_in: Callable[[Any], Tensor]) -> Any:
    """A method that goes to the function mode. Where there is none, it works on the placeholder's `stand_in`."""

    def call(tensor: Tensor, *args: Any, **options: Any) -> Any:
        if has_torch_function((tensor,)):
            return handle_torch_function(method, (tensor,), tensor, *args, **options)
        return method(stand_in(tensor), *args, **options)

    return call


class Placeholder(Tensor):
    """It has a shape, strides and a type, and stands for the value that a slot of a tape will have."""

    ampc_tape: "Tape | None"
    ampc_slot: int
    # Its value, if C++ held on to it when it was to become real.
    ampc_value: Tensor | None = None

    __torch_function__ = _torch_private.tensors.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serves the code that no function mode sees, such as another thread or a legacy constructor."""
        writes = _torch_private.autograd.schema_of(op).is_mutable

        def value_of(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Placeholder):
                return tensor
            if writes or (tensor.requires_grad and torch.is_grad_enabled()):
                raise error_at_user_line(
                    f"{op} was called on a tensor of the step from C++ or from another thread, where ampc cannot "
                    f"follow its gradient or its writes. {_REMEDY}"
                )
            return tensor._value()

        with _torch_private.autograd.without_function_modes(), _torch_private.autograd.heeding_lazy_signs():
            return op(*map_tensors(value_of, tuple(args)), **map_tensors(value_of, kwargs or {}))

    def _value(self) -> Tensor:
        return self.ampc_value if self.ampc_tape is None else self.ampc_tape.peek([self])[0]  # type: ignore[return-value]

    # PyTorch's own would tell no mode of the first two, and refuse the others to a thread that has no mode.
    set_ = _announced(Tensor.set_, lambda tensor: tensor)
    as_subclass = _announced(Tensor.as_subclass, Tensor.detach)
    tolist = _announced(Tensor.tolist, _value)
    numpy = _announced(Tensor.numpy, _value)


def new_placeholder(meta: Meta, tape: "Tape", slot: int) -> Placeholder:
    placeholder: Placeholder = _torch_private.tensors.make_wrapper(
        Placeholder, meta.shape, meta.strides, dtype=meta.dtype, device=meta.device, requires_grad=meta.requires_grad
    )
    placeholder.ampc_tape, placeholder.ampc_slot = tape, slot
    _torch_private.tensors.with_lazy_sign(placeholder, meta.has_lazy_sign)
    _torch_private.tensors.forbid_memory_access(placeholder, _NO_MEMORY)
    return placeholder


def make_real(placeholder: Placeholder, value: Tensor) -> Tensor:
    """Moves `value`, with its place in autograd's graph, into the placeholder. Returns the tensor that now has it."""
    # C++ may refer to the value too, as a profiler does, but not to a new alias of it.
    swap = _torch_private.tensors.try_to_swap
    if not swap(placeholder, value) and not swap(placeholder, value[...]):
        placeholder.ampc_tape, placeholder.ampc_value = None, value
        return value
    del placeholder.ampc_tape, placeholder.ampc_slot
    placeholder.__class__ = Tensor  # type: ignore[assignment]
    return placeholder


def exchange(first: Placeholder, second: Placeholder) -> None:
    _torch_private.tensors.swap_contents(first, second)
    first.ampc_slot, second.ampc_slot = second.ampc_slot, first.ampc_slot


def held_value(tensor: Tensor) -> Tensor:
    return tensor.ampc_value if type(tensor) is Placeholder and tensor.ampc_value is not None else tensor
