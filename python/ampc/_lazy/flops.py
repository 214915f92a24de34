"""Counts the matrix FLOPs that PyTorch runs, as the compiler counts its own."""

from typing import Any

from torch import Tensor, nn

from ampc._torch_private.autograd import TorchDispatchMode, heeding_lazy_signs, is_in_backward_pass
from ampc._torch_private.tensors import FakeTensor

# The position of the first factor.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


def _flops(name: str, args: Any, result: Any) -> int:
    if name in _PRODUCTS:
        return int(2 * result.numel() * args[_PRODUCTS[name]].shape[-1])
    if name == "convolution":
        x, weight, is_transposed = args[0], args[1], args[6]
        return int(2 * (x if is_transposed else result).numel() * weight.shape[1:].numel())
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        query, key, value = args[:3]
        return int(2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1]))
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        weights: list[Tensor] = args[1] if name == "_cudnn_rnn" else args[1:3]
        return int(2 * args[0].shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.dim() == 2))
    return 0


def _guess(args: Any, result: Any) -> int:
    """Another library's op, such as a deformable convolution, is taken for a product with its weight."""
    weights = [each for each in args if isinstance(each, nn.Parameter) and each.dim() > 1]
    return 2 * result.numel() * weights[0].shape[1:].numel() if weights and isinstance(result, Tensor) else 0


class FlopCounter(TorchDispatchMode):
    """It leaves out backward passes and traces."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, Dynamo would compile nothing under the counter."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with heeding_lazy_signs():
            result = op(*args, **(kwargs or {}))
        if not is_in_backward_pass() and not any(isinstance(each, FakeTensor) for each in args[:3]):
            is_aten = getattr(op, "namespace", "aten") == "aten"
            self.flops += _flops(op.__name__.partition(".")[0], args, result) if is_aten else _guess(args, result)
        return result
