"""Makes eager PyTorch compute in true fp32, whatever types the model has."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ampc._torch_private.autograd import TorchDispatchMode, heeding_lazy_signs, schema_of
from ampc._torch_private.tensors import tree_leaves, tree_map

_NUDGE = 2.0**-18
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "convolution"}
_NARROW = (torch.float16, torch.bfloat16)
# A random op would draw other numbers in another type.
_TAGS_LEFT_ALONE = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}


def _is_narrow(value: Any) -> bool:
    return (value.dtype if isinstance(value, Tensor) else value if isinstance(value, torch.dtype) else None) in _NARROW


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _without_data(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_like(value, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _written_operands(op: Any, args: Any, options: Any) -> list[Tensor]:
    """A batch norm writes its statistics without declaring it."""
    declared = schema_of(op).arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | options
    names = [x.name for x in declared if (x.alias_info and x.alias_info.is_write) or x.name.startswith("running_")]
    return [leaf for leaf in tree_leaves([given.get(name) for name in names]) if isinstance(leaf, Tensor)]


class Unrounded(TorchDispatchMode):
    """Keeps an f32 twin of the memory of each 16-bit result, and runs ops on the twins.

    Python and autograd still see the types that the model asked for, so they take the paths that they take in a step.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._twins: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
        self.has_met_16_bits = self.is_paused = False

    def _twin(self, tensor: Tensor, creates: bool = False) -> Tensor | None:
        storage = tensor.untyped_storage()
        count, whole = storage.nbytes() // tensor.itemsize, self._twins.get(storage)
        if whole is None or len(whole) != count:
            if not creates:
                return None
            whole = self._twins[storage] = torch.full((count,), torch.nan, dtype=torch.float32, device=tensor.device)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _widened(self, value: Any) -> Any:
        if not _is_narrow(value):
            return value
        if not isinstance(value, Tensor):
            return torch.float32
        twin = self._twin(value)
        # An element that no longer rounds to the tensor's has been written by something else since.
        return value.float() if twin is None else torch.where(twin.to(value.dtype) == value, twin, value.float())

    def _store(self, target: Tensor, exact: Tensor) -> Tensor:
        if target.shape != exact.shape:
            target.resize_(exact.shape)
        twin = self._twin(target.copy_(exact), creates=True)
        assert twin is not None
        twin.copy_(exact)
        return target

    def _compute(self, op: Any, args: Any, options: Any) -> Any:
        return op(*args, **options)

    @heeding_lazy_signs()
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        leaves = tree_leaves((args, options))
        narrow = [leaf for leaf in leaves if _is_narrow(leaf)]
        self.has_met_16_bits |= bool(narrow)
        if self.is_paused:
            return op(*args, **options)
        if narrow and op.is_view:
            # Another mode hands on composite ops whole, and `to` or `reshape` may copy.
            with self:
                if (result := op.decompose(*args, **options)) is not NotImplemented:
                    return result
        if not narrow or op.namespace != "aten" or op.is_view or _TAGS_LEFT_ALONE.intersection(op.tags):
            return self._compute(op, args, options)
        if not all(_is_plain(leaf) for leaf in leaves if isinstance(leaf, Tensor)):
            return op(*args, **options)

        wide = {id(leaf): self._widened(leaf) for leaf in narrow}
        wide_args, wide_options = tree_map(lambda leaf: wide.get(id(leaf), leaf), (args, options))
        exact = self._compute(op, wide_args, wide_options)
        written = _written_operands(op, args, options)
        targets = {id(wide[id(x)]): self._store(x, wide[id(x)]) for x in written if id(x) in wide}
        targets |= {id(x): x for x in written}
        fallback = narrow[0].dtype if isinstance(narrow[0], Tensor) else narrow[0]
        dtypes = iter(_result_types(op, args, options) or [fallback] * len(tree_leaves(exact)))

        def as_written(result: Any) -> Any:
            dtype = next(dtypes)
            if not isinstance(result, Tensor) or id(result) in targets:
                return targets.get(id(result), result)
            is_rounded = dtype in _NARROW and result.dtype == torch.float32 and _is_plain(result)
            return self._store(torch.empty_like(result, dtype=dtype), result) if is_rounded else result

        return tree_map(as_written, exact)


def _result_types(op: Any, args: Any, options: Any) -> list[torch.dtype | None] | None:
    """None if it takes data to tell, as for a selection by a mask."""
    args, options = tree_map(_without_data, (args, options))
    try:
        return [getattr(result, "dtype", None) for result in tree_leaves(op(*args, **options))]
    except (RuntimeError, TypeError, ValueError):
        return None


class Nudged(Unrounded):
    """Moves the result of each matrix op by a little more than adding in another order would.

    That may take an input of a ReLU across zero, and one such element can move a gradient by 1%. Whichever way
    rounding took it, one of the two signs takes it that way too.
    """

    def __init__(self, sign: int) -> None:
        super().__init__()
        self._step, self._generator = sign * _NUDGE, torch.Generator("cpu").manual_seed(0)

    def _compute(self, op: Any, args: Any, options: Any) -> Any:
        result = op(*args, **options)
        is_product = op.__name__.partition(".")[0] in _PRODUCTS
        if is_product and result.dtype == torch.float32 and _is_plain(result) and result.numel():
            noise = torch.randn(result.shape, generator=self._generator, dtype=torch.float32, device="cpu")
            result.add_(noise.to(result.device) * (self._step * result.abs().median()))
        return result
