"""Apex's interface: `from ampc import amp` replaces `from apex import amp`. See docs/migrating.md."""

from ampc.amp._casts import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from ampc.amp._handle import AmpState, init
from ampc.amp._interface import initialize, load_state_dict, master_params, scale_loss, state_dict

_amp_state = AmpState()

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
