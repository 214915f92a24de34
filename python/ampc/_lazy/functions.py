"""What kind of function each of PyTorch's is, to a recorder."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ampc._lazy.arguments import tensors_within

Function = Callable[..., Any]


def getter(name: str) -> Function:
    found: Function = getattr(Tensor, name).__get__
    return found


def setter(name: str) -> Function:
    found: Function = getattr(Tensor, name).__set__
    return found


def named(names: str, *owners: object) -> set[Function]:
    """The methods of tensors and the functions of `torch`, or else of `owners`, that have those names."""
    found = (getattr(owner, name, None) for name in names.split() for owner in owners or (Tensor, torch))
    return {function for function in found if callable(function)}


def name_of(function: Function) -> str:
    """That of its attribute, for a getter or a setter."""
    name = str(getattr(function, "__name__", function))
    return str(function.__self__.__name__) if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


_ATTRIBUTES = (
    "shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_sparse is_sparse_csr is_nested is_mps "
    "is_xpu is_xla is_mkldnn is_quantized itemsize nbytes retains_grad output_nr"
)
# They read nothing that a placeholder lacks.
METADATA = frozenset(
    {
        *map(getter, _ATTRIBUTES.split()),
        *named("size dim ndimension numel nelement stride element_size is_contiguous is_floating_point is_complex"),
        *named("__len__ __dir__ get_device is_signed is_same_size is_inference is_conj is_neg result_type dim_order"),
    }
)
# They read values, and give something that shares no memory and has no gradient.
READS = frozenset(
    named("item tolist __bool__ __int__ __float__ __index__ __complex__ __contains__ __repr__ __format__")
    | named("equal allclose is_nonzero")
)
# They make a tensor from numbers alone.
FACTORIES = frozenset(
    named("zeros ones empty full arange linspace eye rand randn randint normal scalar_tensor tensor as_tensor", torch)
)
DATA = getter("data")
# Of the getters, only these give a value that is computed.
COMPUTED_ATTRIBUTES = frozenset(map(getter, ("data", "T", "mT", "H", "mH", "real", "imag")))
# No number changes the shapes or the types of their results, and each takes a tensor for any of its numbers.
ARITHMETIC = frozenset(
    named("add add_ sub sub_ rsub mul mul_ div div_ true_divide floor_divide remainder lerp lerp_ where")
    | named("masked_fill masked_fill_ fill_ clamp clamp_ clip clamp_min clamp_max eq ne lt le gt ge")
    | named("__rsub__ __rdiv__ __rtruediv__ __floordiv__ __mod__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__", Tensor)
)
# What each does to the tensor's own sizes, strides or history, the other does in a view.
RESHAPING_IN_PLACE = {
    getattr(Tensor, f"{name}_"): getattr(Tensor, name)
    for name in ("unsqueeze", "squeeze", "transpose", "t", "swapaxes", "swapdims", "detach")
}
# A tensor of one integer stands for that integer in their arguments.
TAKING_SIZES = frozenset(
    FACTORIES
    | named("view reshape expand repeat narrow topk split chunk roll new_zeros new_ones new_full new_empty unflatten")
    | named("__getitem__ __setitem__", Tensor)
)
# They need no value of their first operand.
TAKING_A_TEMPLATE = frozenset(
    named("new_zeros new_ones new_full new_empty", Tensor)
    | named("zeros_like ones_like full_like empty_like rand_like randn_like randint_like", torch)
)
INDEXING = frozenset(named("__getitem__ __setitem__", Tensor))
# They hand out a tensor's memory, through which Python may write at any later time.
EXPOSING = frozenset(named("numpy __array__ __dlpack__ untyped_storage storage share_memory_", Tensor))
_ABOUT_MEMORY = frozenset(
    named("data_ptr storage_offset is_pinned is_shared is_set_to as_subclass __deepcopy__", Tensor)
)
_WRITING_UNANNOUNCED = ("batch_norm", "instance_norm", "embedding", "fused_moving_avg", "flatten_weight")
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_AUGMENTED = {f"__i{name}__" for name in _OPERATORS}


def is_foreign(function: Function) -> bool:
    """Whether it may do more than compute, so that it must run when it is called."""
    module = getattr(function, "__module__", None) or "torch"
    is_pytorchs = module.split(".")[0] == "torch" and not module.startswith(("torch.distributed", "torch.autograd"))
    return isinstance(function, FunctionType) and not is_pytorchs


def needs_real_tensors(function: Function) -> bool:
    is_attribute = getattr(function, "__name__", "") in ("__get__", "__set__", "__delete__")
    return (is_attribute and function not in COMPUTED_ATTRIBUTES) or function in EXPOSING or function in _ABOUT_MEMORY


def write_targets(function: Function, args: Any, options: dict[str, Any]) -> list[Tensor]:
    """The operands that the call may write, or change in another way."""
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    is_own_op = isinstance(function, type(torch.ops.aten.add) | type(torch.ops.aten.add.Tensor))
    if is_own_op or is_foreign(function):
        return tensors_within((args, options))
    if any(part in name for part in _WRITING_UNANNOUNCED):
        is_harmless = "embedding" in name and "renorm" not in name and options.get("max_norm") is None
        return [] if is_harmless else tensors_within((args[1:] if "norm" in name else args, options))
    is_in_place = (name.endswith("_") and not name.endswith("__")) or name in _AUGMENTED or options.get("inplace")
    if is_in_place or name in ("__setitem__", "__set__") or function in EXPOSING:
        return tensors_within(args[0] if args else options)
    return tensors_within(options.get("out"))


def call_in_pytorch(function: Function, args: Any, options: dict[str, Any]) -> Any:
    """With autocast off, unless the call needs it: code that has seen the flag may pass 16-bit operands to any op."""
    try:
        return function(*args, **options)
    except RuntimeError:
        narrow = [x for x in tensors_within((args, options)) if x.dtype in (torch.float16, torch.bfloat16)]
        if not narrow:
            raise
    with torch.autocast(narrow[0].device.type, narrow[0].dtype, cache_enabled=False):
        return function(*args, **options)
