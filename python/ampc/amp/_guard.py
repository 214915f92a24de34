"""Takes over an optimizer's `step`, so that it does nothing after an overflow."""

import copy
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampc import _torch_private
from ampc._errors import error_at_user_line
from ampc._lazy.interception import aside
from ampc._model import optim
from ampc._step.result import PendingStatus
from ampc.amp._buffers import StagedBuffers
from ampc.amp._fused import FusedUpdate
from ampc.amp._gradients import FiniteCheck, Gradients, parameters_of
from ampc.amp._state import STATE

_ATTRIBUTE = "_ampc_guard"


class _OverflowError(Exception):
    """Raised within a closure, to abandon the optimizer's step after an overflow."""


class Guard:
    def __init__(self, optimizer: Optimizer, buffers: StagedBuffers, is_verbose: bool) -> None:
        self.gradients = Gradients(optimizer)
        self._optimizer, self._buffers, self._is_verbose = optimizer, buffers, is_verbose
        earlier = find_guard(optimizer)
        # What the instance had in place of its class's `step`, such as a scheduler's wrapper.
        self._patch: Callable[..., Any] | None = vars(optimizer).get("step")
        if earlier is not None and self._patch == earlier._method:
            self._patch = earlier._patch
        elif earlier is not None:
            earlier._is_superseded = True
        # True once a later `initialize` has guarded a wrapper around this guard. This guard then only passes calls on.
        self._is_superseded: bool = False
        self._fused = FusedUpdate(optimizer)
        self._unreported: tuple[PendingStatus, FiniteCheck | None] | None = None
        # The fused update's trainer serves one thread at a time.
        self._lock = threading.RLock()

        @functools.wraps(type(optimizer).step)
        def step(_: Optimizer, *args: Any, **options: Any) -> Any:
            with self._lock, aside("optimizer.step()"):
                return (self._own_step if self._is_superseded else self._step)(*args, **options)

        function = torch.compiler.disable(step)
        _torch_private.optimizers.mark_step_as_tracked(function)
        optim.mark_as_guard(function, self._patch)
        self._method: Callable[..., Any] = types.MethodType(function, optimizer)
        vars(optimizer).update({"step": self._method, _ATTRIBUTE: self})

    def _own_step(self, *args: Any, **options: Any) -> Any:
        if self._patch is not None:
            return self._patch(*args, **options)
        return type(self._optimizer).step(self._optimizer, *args, **options)

    def settle(self, caller: str) -> None:
        """Unscales the gradients now, if `delay_unscale` left them scaled."""
        if self.gradients.is_in_backward:
            raise error_at_user_line(f"{caller} is within amp.scale_loss, where gradients are scaled. Move it below")
        with aside(caller):
            Gradients.unscale([self.gradients])

    def _take_finite_check(self) -> FiniteCheck | None:
        self.settle("optimizer.step()")
        if not STATE.has_checked_compilation and any(x.grad is not None for x in parameters_of(self._optimizer)):
            STATE.warn_unless_compiled()
        finite_check, self.gradients.finite_check = self.gradients.finite_check, None
        return finite_check

    def _report(self, finite_check: FiniteCheck | None) -> None:
        if self._is_verbose:
            reason = finite_check.describe() if finite_check and finite_check.skip else "a gradient is not finite"
            print(f"ampc.amp skipped a step: {reason}")

    def _report_fused(self) -> None:
        unreported, self._unreported = self._unreported, None
        if unreported is not None and unreported[0].status().skipped:
            self._report(unreported[1])

    def _step(self, *args: Any, **options: Any) -> Any:
        _torch_private.optimizers.note_optimizer_stepped(self._optimizer)
        self._report_fused()
        for model in list(STATE.models):
            model.end_forward_pass()
        closure = options.pop("closure", None)
        if len(args) == 1 and (args[0] is None or callable(args[0])):
            closure, args = args[0], ()
        if closure is None:
            return self._update(*args, **options)
        if not self._fused.knows_the_rule():
            return self._update_with(closure, *args, **options)
        with torch.enable_grad():
            loss = closure()
        self._update()
        return loss

    def _update(self, *args: Any, **options: Any) -> Any:
        finite_check = self._take_finite_check()
        skip = finite_check.skip if finite_check else None
        self._buffers.commit_unless(skip, parameters_of(self._optimizer))
        pending = self._fused.run(parameters_of(self._optimizer), skip)
        if pending is not None:
            # On a GPU a skip is reported one step late, so that the host never waits for the device.
            self._unreported = (pending, finite_check) if self._is_verbose else None
            if pending.is_ready:
                self._report_fused()
            return None
        if skip is not None and skip:
            self._report(finite_check)
            return None
        return self._own_step(*args, **options)

    def _update_with(self, closure: Callable[[], Any], *args: Any, **options: Any) -> Any:
        """Runs an optimizer that calls the closure itself, as LBFGS does.

        It may change the weights between two calls, so they are copied first, and put back after an overflow.
        """
        optimizer, losses = self._optimizer, []
        parameters = parameters_of(optimizer)
        weights = [parameter.detach().clone() for parameter in parameters]
        state = {parameter: copy.deepcopy(moments) for parameter, moments in optimizer.state.items()}

        def check() -> None:
            finite_check = self._take_finite_check()
            if finite_check and finite_check.skip:
                self._buffers.commit_unless(finite_check.skip, parameters)
                self._report(finite_check)
                raise _OverflowError

        def checked_closure() -> Any:
            losses.append(closure())
            check()
            return losses[-1]

        try:
            check()
            result = self._own_step(*args, closure=checked_closure, **options)
        except _OverflowError:
            _restore(parameters, weights)
            optimizer.state.clear()
            optimizer.state.update(state)
            return losses[0] if losses else None
        self._buffers.commit_unless(None, parameters)
        return result


@torch.no_grad()
def _restore(parameters: list[Tensor], weights: list[Tensor]) -> None:
    _torch_private.tensors.copy_each(parameters, weights)


def find_guard(optimizer: Optimizer) -> Guard | None:
    guard: Guard | None = getattr(optimizer, "__dict__", {}).get(_ATTRIBUTE)
    return guard
