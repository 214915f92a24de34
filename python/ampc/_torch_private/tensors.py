"""Tensors, with data and without."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only


def version_of(tensor: Tensor) -> int:
    """Counts the writes that autograd has seen. It sees none to an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def new_fake(
    mode: FakeTensorMode, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Several times as quick as a factory within the mode."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return FakeTensor(mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device)


def mark_as_parameter(fake: Tensor) -> None:
    """For `isinstance`."""
    vars(fake)["_is_param"] = True


def versions_of(parameters: Sequence[Tensor]) -> list[int]:
    return [tensor._version for tensor in parameters]


def sparse_values(tensor: Tensor) -> Tensor:
    """Unlike `Tensor.values`, this takes a tensor that is not coalesced."""
    return tensor._values()


def is_alias_of(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def storage_users(storage: torch.UntypedStorage) -> int:
    """The number of tensors that lie in it, with those that only C++ or a NumPy array holds."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def is_functorch_wrapper(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for many, as a gradient does under `is_grads_batched` or `vmap`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or is_functorch_wrapper(tensor)


def has_tangent(tensor: Tensor) -> bool:
    dual = torch.autograd.forward_ad
    return dual._current_level >= 0 and dual.unpack_dual(tensor).tangent is not None


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def multiply_each(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def multiply_and_check(tensors: list[Tensor], factor: Tensor, found: Tensor) -> None:
    """Multiplies in place, and sets `found` to 1 if any element was not finite."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, factor)


make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# Exchanges all that two tensors hold in C++. Each must be `is_sole_owner`.
swap_contents: Callable[[Tensor, Tensor], None] = torch._C._swap_tensor_impl
# Given a tensor and a message, makes C++ raise that in place of handing out a null pointer to the tensor's memory.
forbid_memory_access: Callable[[Tensor, str], None] = torch._C._set_storage_access_error_msg
is_all_true: Callable[[Tensor], Tensor] = torch._is_all_true
reshape_from_tensor: Callable[[Tensor, Tensor], Tensor] = torch._reshape_from_tensor
make_dual: Callable[..., Tensor] = torch._make_dual


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether nothing in C++ refers to the tensor, as a view or autograd's graph would."""
    return bool(tensor._use_count() == 1)


def try_to_swap(first: Tensor, second: Tensor) -> bool:
    """Fails if C++ refers to either, also weakly, which shows in no other way."""
    if not is_sole_owner(first) or not is_sole_owner(second):
        return False
    try:
        swap_contents(first, second)
    except RuntimeError:
        return False
    return True


def has_lazy_sign(tensor: Tensor) -> bool:
    """Whether its memory holds the conjugates or the negatives of its elements, as after `z.conj()` and its `imag`."""
    return tensor.is_conj() or tensor.is_neg()


def with_lazy_sign(new: Tensor, is_lazy: bool) -> Tensor:
    """Sets the conjugate bit of a complex tensor, or the negative bit of a real one, if `is_lazy`."""
    if is_lazy:
        (torch._C._set_conj if new.is_complex() else torch._C._set_neg)(new, True)
    return new
