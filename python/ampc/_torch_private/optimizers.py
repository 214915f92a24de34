"""Optimizers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def is_initialized(optimizer: Optimizer) -> bool:
    """A wrapper of another optimizer commonly does not call `Optimizer.__init__`."""
    return vars(optimizer).keys() >= {"state", "param_groups", "defaults", "_optimizer_step_pre_hooks"}


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    """The hooks that run around `optimizer.step`: its own, and those for every optimizer."""
    return [
        *_global_optimizer_pre_hooks.values(),
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *_global_optimizer_post_hooks.values(),
    ]


@contextlib.contextmanager
def innermost_step_hooks(optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Has `step` call those within all its other hooks."""
    with (
        optimizer.register_step_pre_hook(lambda *_: before()),
        optimizer.register_step_post_hook(lambda *_: after()) as handle,
    ):
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(handle.id, last=False)
        yield


def overrides_state_setup(optimizer: Optimizer) -> bool:
    """Whether `step` gathers its gradients and makes its moments by other code than PyTorch's."""
    for owner in (optimizer, *type(optimizer).__mro__):
        if "_init_group" in vars(owner):
            return not (isinstance(owner, type) and owner.__module__.startswith("torch.optim."))
    return False


def is_within_grad_scaler_step(optimizer: Optimizer) -> bool:
    """A `GradScaler` hands a fused optimizer its scale and its status as attributes, for the length of `step`."""
    return hasattr(optimizer, "found_inf")


def note_optimizer_stepped(optimizer: Optimizer) -> None:
    """A scheduler warns if it steps before this."""
    vars(optimizer)["_opt_called"] = True


def mark_step_as_tracked(step: Callable[..., Any]) -> None:
    """A scheduler wraps a `step` without this mark, and warns if the mark goes. `step` must note that it has run."""
    vars(step)["_wrapped_by_lr_sched"] = True
