"""Compiles a model through whichever entry point the loop calls. The outermost call records all that runs in it."""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ampc import _torch_private
from ampc._distributed.ranks import Ranks
from ampc._errors import error_at_user_line
from ampc._lazy.interception import PARALLEL_WRAPPERS, listening
from ampc._lazy.report import ShareReport
from ampc._region.forward import Forward
from ampc._settings import Settings
from ampc._torch_private.modules import CALL
from ampc.amp._entries import add_entries, remove_entries
from ampc.amp._policy import NARROW, Policy, cast

if TYPE_CHECKING:
    from ampc.amp._state import State


def check_model(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.dtype in NARROW and parameter.requires_grad:
            raise error_at_user_line(
                f"the parameter {name} is {parameter.dtype}. Leave what you train in float32: ampc makes the 16-bit "
                "copies"
            )


def _unwrapped(model: nn.Module) -> nn.Module:
    """The module behind a proxy that poses as it, and within the wrappers of `torch.compile` and of parallelism."""
    model = _torch_private.modules.without_compile_wrapper(next(model.modules()))
    return _unwrapped(model.module) if isinstance(model, PARALLEL_WRAPPERS) else model


class _Call(threading.local):
    # What is closed when the outermost call ends, and whether that includes the watch over the running statistics.
    stack: contextlib.ExitStack | None = None
    is_watching = False


class ServedModel:
    def __init__(self, model: nn.Module, policy: Policy, state: "State") -> None:
        self._model, self._policy, self._state, self._call = _unwrapped(model), policy, state, _Call()
        names = repr([name for name, _ in self._model.named_parameters()])
        # Names the model's repairs in a checkpoint. It is the same in every run of one model.
        self.key = f"model {hashlib.sha256(names.encode()).hexdigest()[:16]}"
        settings = Settings(policy.opt_level, policy.dtype, None, None, 1, {}, policy.repair)
        self.forward = Forward(self._model, settings, ShareReport("the model", expects_whole=False), self.key)
        self._modules = {id(x): x for x in self._model.modules() if not isinstance(x, PARALLEL_WRAPPERS)}
        for module in self._modules.values():
            add_entries(module, self._serve)

    def release(self) -> None:
        for module in self._modules.values():
            remove_entries(module)

    def end_forward_pass(self) -> None:
        """Ends the watch over the running statistics early, for an optimizer step within one of the model's methods."""
        if self._call.stack is not None:
            self._call.stack.close()
            self._call.is_watching = False

    def _with_casts(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            args, options = cast((args, options), torch.float32)
            return cast(method(*args, **options), self._policy.output_dtype or torch.float32)

        return call

    def _serve(self, module: nn.Module, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        method, recorder = getattr(type(module), name).__get__(module), listening()
        if recorder is None and _torch_private.autograd.is_traced_or_transformed():
            return method(*args, **options)
        if recorder is None:
            return self._record(module, name, args, options)
        if (stack := self._call.stack) and not self._call.is_watching and name in (CALL, "forward"):
            # Only a forward pass is watched. What another method writes to running statistics, as in loading them, must
            # never be undone.
            self._call.is_watching = True
            with recorder.suspended():
                stack.enter_context(self._state.buffers.watching(self._model))
        return (self._with_casts(method) if name == "forward" and module is self._model else method)(*args, **options)

    def _record(self, module: nn.Module, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        wrapper = _torch_private.modules.running_data_parallel()
        if self._state.ranks is None and wrapper is not None:
            self._state.ranks = Ranks(wrapper.process_group)
        call, is_own = self._call, id(module) in self._modules
        outer = call.stack, call.is_watching

        def enter(*args: Any, **options: Any) -> Any:
            return self._serve(module, name, args, options)

        with contextlib.ExitStack() as stack:
            call.stack, call.is_watching = stack if is_own else None, False
            try:
                return self.forward(enter, args, options, None if is_own else module)
            finally:
                call.stack, call.is_watching = outer
