"""Sees each call of PyTorch before the dispatcher does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ampc._capture.layers import gaussian_nll_loss
from ampc._capture.nested import map_tensors, tensors_in
from ampc._capture.sites import data_dependence_error
from ampc._capture.tracer import Tracer
from ampc._errors import error_at_user_line
from ampc._torch_private.autograd import below_autograd
from ampc._torch_private.tensors import DataDependentOutputException, DynamicOutputShapeException, FakeTensor

_DATA: Any = Tensor.data
_REFUSED = {
    _DATA.__set__: "assignment to Tensor.data",
    Tensor.register_hook: "Tensor.register_hook",
    Tensor.backward: "Tensor.backward",
    torch.autograd.backward: "torch.autograd.backward",
    torch.autograd.grad: "torch.autograd.grad",
}
_REPLACED: dict[Any, Any] = {_DATA.__get__: Tensor.detach, torch.nn.functional.gaussian_nll_loss: gaussian_nll_loss}
_READS_DATA = {Tensor.numpy, Tensor.__array__, Tensor.tolist}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor}


@contextlib.contextmanager
def autocast_flag(device_type: str, enabled: bool) -> Iterator[None]:
    before = torch.is_autocast_enabled(device_type)
    torch.set_autocast_enabled(device_type, enabled)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, before)


@contextlib.contextmanager
def autocast_type(device_type: str, dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_autocast_dtype(device_type)
    torch.set_autocast_dtype(device_type, dtype)
    try:
        yield
    finally:
        torch.set_autocast_dtype(device_type, before)


class Calls(TorchFunctionMode):
    """Replaces the model's tensors with stand-ins, so that nothing can change them, and keeps autograd away.

    The model's code runs with autocast on, so that a region that turns it off shows. No op does.
    """

    def __init__(self, tracer: Tracer, device_type: str) -> None:
        super().__init__()
        self._tracer = tracer
        self._device_type = device_type

    def _replace(self, tensor: Tensor) -> Tensor:
        is_plain = torch.func.debug_unwrap(tensor) is tensor
        return self._tracer.stand_in(tensor) if is_plain and self._tracer.is_traced(tensor) else tensor

    def _show_gradients(self, tensors: list[Tensor]) -> None:
        """Sets `requires_grad` as autograd would have, since models and autograd.Function look at it."""
        for tensor in tensors:
            if isinstance(tensor, FakeTensor) and not tensor.requires_grad and self._tracer.read(tensor).differentiable:
                tensor.requires_grad = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._tracer.at_current_site(), autocast_flag(self._device_type, False):
            args, options = map_tensors(self._replace, (tuple(args), kwargs or {}))
            operands = tensors_in((args, options))
            if not any(isinstance(tensor, FakeTensor) for tensor in operands):
                return function(*args, **options)
            if function in _REFUSED:
                raise error_at_user_line(f"ampc does not support {_REFUSED[function]} within a step")
            if function in _READS_DATA or (function in _CONSTRUCTORS and not isinstance(args[0], Tensor)):
                raise data_dependence_error(shape=False)
            function = _REPLACED.get(function, function)
            # Below autograd, composite ops such as attention and cross-entropy reach the tracer whole. Inference
            # mode would do that too, but its tensors are refused by activation checkpointing, among others.
            with below_autograd():
                self._show_gradients(operands)
                try:
                    result = function(*args, **options)
                except (DataDependentOutputException, DynamicOutputShapeException) as cause:
                    raise data_dependence_error(isinstance(cause, DynamicOutputShapeException)) from None
                self._show_gradients(tensors_in(result))
                return result
