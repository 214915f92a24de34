"""Has PyTorch check an op's arguments and work out its results' shapes, strides and types."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ampc._capture.ir.sizes import is_symbolic
from ampc._capture.nested import map_tensors, tensors_in
from ampc._torch_private.autograd import python_kernels
from ampc._torch_private.tensors import FakeTensorMode, has_lazy_sign, with_lazy_sign


def _description(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return _description((*value.shape, *value.stride())), value.dtype, value.device, has_lazy_sign(value)
    if isinstance(value, tuple | list):
        return tuple(map(_description, value))
    return type(value), value.node.expr if is_symbolic(value) else value


class Inference:
    def __init__(self, sizes: ShapeEnv | None, remembers: bool = False) -> None:
        """It `remembers` results, and PyTorch does not, if it is told to or if sizes vary."""
        self.has_sizes = sizes is not None
        self._mode = FakeTensorMode(shape_env=sizes)
        # With sizes that vary, PyTorch's cache costs more than it saves. This one lets equal layers cost one.
        self._remembers = remembers or self.has_sizes
        self._mode.cache_enabled = not self._remembers
        self._known: dict[Hashable, Any] = {}

    def fake(self, shape: Sequence[int], strides: Sequence[int], like: Tensor) -> Tensor:
        dtype, device, is_lazy = like.dtype, like.device, has_lazy_sign(like)
        with self._mode:
            return with_lazy_sign(torch.empty_strided(shape, strides, dtype=dtype, device=device), is_lazy)

    def _run(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        # Only the Python forms of many ops take sizes that vary.
        with self._mode, python_kernels() if self.has_sizes else contextlib.nullcontext():
            results = op(*args, **options)
            if self.has_sizes and op is torch.ops.aten.cross_entropy_loss.default and args[3:4] == (0,):
                # The Python form of nll_loss takes "no reduction" for its `size_average`, and gives one number.
                scores = args[0]
                return scores.new_empty((scores.shape[0], *scores.shape[2:]) if scores.dim() > 1 else ())
            return results

    def __call__(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        """The arguments' tensors are fake, and so are the results."""
        if not self._remembers:
            return self._run(op, args, options)
        key = op, _description((args, *options.items()))
        if key in self._known:
            return map_tensors(lambda like: self.fake(like.shape, like.stride(), like), self._known[key])
        results = self._run(op, args, options)
        if not {*map(id, tensors_in(results))} & {*map(id, tensors_in((args, options)))}:
            self._known[key] = results
        return results
