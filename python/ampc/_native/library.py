"""The declarations of ampc-c/ampc.h, for ctypes."""

import ctypes
import enum
import functools
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from ampc._errors import Error

# In the order of ampc_type.
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)


class Role(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    PARAMETER = 2
    BUFFER = 3
    MOMENT = 4
    HYPERPARAMETER = 5
    CONTROL = 6
    CACHE = 7


class Symptom(enum.IntEnum):
    HEALTHY = 0
    FORWARD_NOT_FINITE = 1
    GRADIENT_NOT_FINITE = 2


class RepairMode(enum.IntEnum):
    AND_RELOAD = 0
    BY_HOST = 1
    NEVER = 2


class ScaleLevel(enum.IntEnum):
    UNKNOWN = 0
    ABOVE_FLOOR = 1
    AT_FLOOR = 2


class MessageKind(enum.IntEnum):
    REPAIR = 0
    NEW_PLACE = 1
    STALL = 2
    PROBE_FAILED = 3


class CTensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("type", c_int), ("rank", c_int32), ("shape", POINTER(c_int64)))


class CNamedTensor(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("tensor", CTensor))


class CSlot(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("role", c_int),
        ("type", c_int),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
        ("written", c_int32),
    )


class StepStatus(ctypes.Structure):
    _fields_ = (
        ("loss", c_float),
        ("scale", c_float),
        ("grad_norm", c_float),
        ("applied", c_int32),
        ("skipped", c_int32),
    )


class CTiming(ctypes.Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("name", c_char_p),
        ("source", c_char_p),
        ("bytes", c_int64),
        ("flops", c_int64),
        ("seconds", c_double),
    )


class KernelCounts(ctypes.Structure):
    _fields_ = (("built", c_size_t), ("found_in_memory", c_size_t), ("found_on_disk", c_size_t))


class BackwardPlan(ctypes.Structure):
    _fields_ = (
        ("saved_bytes", c_size_t),
        ("input_is_read", POINTER(c_int32)),
        ("input_has_gradient", POINTER(c_int32)),
        ("output_has_gradient", POINTER(c_int32)),
    )


class BackwardStages(ctypes.Structure):
    _fields_ = (("count", c_size_t), ("part_bytes", POINTER(c_size_t)), ("stage_of_gradient", POINTER(c_size_t)))


class CFinding(ctypes.Structure):
    _fields_ = (
        ("cause", c_int),
        ("in_gradient", c_int32),
        ("op", c_char_p),
        ("name", c_char_p),
        ("module", c_char_p),
        ("source", c_char_p),
        ("magnitude", c_double),
        ("repair", c_char_p),
    )


class CBatch(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(CTensor)),
        ("input_count", c_size_t),
        ("output_gradients", POINTER(CTensor)),
        ("output_count", c_size_t),
    )


ALLOCATE = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
RELEASE = CFUNCTYPE(None, c_void_p, c_void_p)


class CAllocator(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("allocate", ALLOCATE), ("release", RELEASE))


class CSum(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_size_t), ("succeeded", c_int32))


SUM_PHASE = CFUNCTYPE(None, c_void_p, POINTER(CSum))


class CShard(ctypes.Structure):
    _fields_ = (("whole", c_void_p), ("part", c_void_p), ("count", c_size_t), ("type", c_int))


class CExchange(ctypes.Structure):
    _fields_ = (("gathers", c_int), ("shards", POINTER(CShard)), ("shard_count", c_size_t), ("succeeded", c_int32))


EXCHANGE_PHASE = CFUNCTYPE(None, c_void_p, POINTER(CExchange))


class CRanks(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("start_sum", SUM_PHASE), ("finish_sum", SUM_PHASE))


class CExchanges(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("start", EXCHANGE_PHASE), ("finish", EXCHANGE_PHASE))


class CRepair(ctypes.Structure):
    _fields_ = (("op", c_char_p), ("kind", c_char_p))


class COverflowSettings(ctypes.Structure):
    _fields_ = (("repair", c_int), ("is_advisory", c_int32), ("repairs", POINTER(CRepair)), ("repair_count", c_size_t))


ALL_GATHER = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_size_t, c_void_p)


class CGather(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("ranks", c_size_t), ("all_gather", ALL_GATHER))


class COverflowContext(ctypes.Structure):
    _fields_ = (
        ("step", c_int64),
        ("input_names", POINTER(c_char_p)),
        ("gather", POINTER(CGather)),
        ("batch", POINTER(CBatch)),
        ("outputs", POINTER(CTensor)),
        ("output_count", c_size_t),
        ("scale_level", c_int),
        ("is_quiet_about_fp32", c_int32),
    )


class CMessage(ctypes.Structure):
    _fields_ = (("kind", c_int), ("text", c_char_p))


class COverflow(ctypes.Structure):
    _fields_ = (
        ("finding", CFinding),
        ("step", c_int64),
        ("rank", c_int32),
        ("replayed", c_int32),
        ("place", c_char_p),
        ("action", c_char_p),
        ("text", c_char_p),
    )


class COverflowReport(ctypes.Structure):
    _fields_ = (
        ("messages", POINTER(CMessage)),
        ("message_count", c_size_t),
        ("overflows", POINTER(COverflow)),
        ("overflow_count", c_size_t),
        ("repairs", POINTER(CRepair)),
        ("repair_count", c_size_t),
        ("repaired", c_int32),
        ("undo_backoff", c_int32),
    )


_FALLIBLE = object()
_SOURCE = (c_char_p, c_size_t, c_char_p, c_char_p)
_TENSORS = (POINTER(CTensor), c_size_t)
_STEP = (c_void_p, c_void_p, *_TENSORS, *_TENSORS)
_PARTS = (POINTER(c_void_p), c_size_t)
_USED_OUTPUTS = (c_void_p, c_void_p, POINTER(c_int32), c_size_t)
_GRADIENTS = (c_void_p, c_void_p, POINTER(CTensor), *_TENSORS, *_TENSORS)
_REPORT = POINTER(COverflowReport)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "ampc_error_message": (c_char_p, c_void_p),
    "ampc_error_destroy": (None, c_void_p),
    "ampc_compile": (_FALLIBLE, *_SOURCE, POINTER(c_void_p)),
    "ampc_program_destroy": (None, c_void_p),
    "ampc_lower": (_FALLIBLE, *_SOURCE, POINTER(c_void_p)),
    "ampc_text_destroy": (None, c_void_p),
    "ampc_program_slot_count": (c_size_t, c_void_p),
    "ampc_program_slot": (POINTER(CSlot), c_void_p, c_size_t),
    "ampc_program_narrow_op": (c_char_p, c_void_p, c_size_t),
    "ampc_program_fp8_op": (c_char_p, c_void_p, c_size_t),
    "ampc_program_kernel_counts": (KernelCounts, c_void_p),
    "ampc_program_sum_signature": (ctypes.c_uint64, c_void_p),
    "ampc_trainer_create": (_FALLIBLE, c_char_p, POINTER(c_void_p)),
    "ampc_trainer_destroy": (None, c_void_p),
    "ampc_trainer_set_stream": (_FALLIBLE, c_void_p, c_void_p),
    "ampc_trainer_set_allocator": (_FALLIBLE, c_void_p, POINTER(CAllocator)),
    "ampc_trainer_set_ranks": (_FALLIBLE, c_void_p, POINTER(CRanks)),
    "ampc_trainer_set_exchanges": (_FALLIBLE, c_void_p, POINTER(CExchanges)),
    "ampc_trainer_bind": (_FALLIBLE, c_void_p, c_char_p, POINTER(CTensor)),
    "ampc_trainer_load": (_FALLIBLE, c_void_p, c_void_p),
    "ampc_trainer_unload": (None, c_void_p, c_void_p),
    "ampc_trainer_write": (_FALLIBLE, c_void_p, c_char_p, c_void_p, c_size_t),
    "ampc_trainer_read": (_FALLIBLE, c_void_p, c_char_p, c_void_p, c_size_t),
    "ampc_trainer_save": (_FALLIBLE, c_void_p, c_void_p, c_char_p, POINTER(CNamedTensor), c_size_t),
    "ampc_trainer_refresh": (None, c_void_p),
    "ampc_trainer_step": (_FALLIBLE, *_STEP),
    "ampc_trainer_profile": (_FALLIBLE, *_STEP, POINTER(POINTER(CTiming)), POINTER(c_size_t)),
    "ampc_trainer_verdict": (_FALLIBLE, c_void_p, POINTER(StepStatus)),
    "ampc_trainer_plan_backward": (_FALLIBLE, *_USED_OUTPUTS, POINTER(BackwardPlan)),
    "ampc_trainer_plan_stages": (_FALLIBLE, *_USED_OUTPUTS, POINTER(BackwardStages)),
    "ampc_trainer_forward_in_parts": (_FALLIBLE, *_STEP, *_PARTS),
    "ampc_trainer_backward_stage": (_FALLIBLE, *_GRADIENTS, *_PARTS, c_size_t),
    "ampc_trainer_memory_budget": (c_size_t, c_void_p, c_void_p),
    "ampc_trainer_fallback": (c_char_p, c_void_p, c_size_t),
    "ampc_trainer_symptom": (_FALLIBLE, c_void_p, POINTER(c_int)),
    "ampc_overflow_policy_create": (_FALLIBLE, POINTER(COverflowSettings), POINTER(c_void_p)),
    "ampc_overflow_policy_destroy": (None, c_void_p),
    "ampc_trainer_handle_overflow": (_FALLIBLE, c_void_p, c_void_p, c_void_p, POINTER(COverflowContext), _REPORT),
    "ampc_probe_is_due": (c_int32, c_void_p, c_int64),
    "ampc_trainer_probe": (_FALLIBLE, c_void_p, c_void_p, c_void_p, POINTER(COverflowContext), _REPORT),
    "ampc_overflow_policy_note_status": (_FALLIBLE, c_void_p, POINTER(StepStatus), c_char_p, _REPORT),
    "ampc_overflow_policy_note_finding": (_FALLIBLE, c_void_p, c_int64, POINTER(CFinding), _REPORT),
    "ampc_explain": (_FALLIBLE, *_SOURCE, POINTER(c_void_p)),
    "ampc_trainer_measure": (_FALLIBLE, c_void_p, c_void_p, POINTER(CBatch), c_int32, POINTER(c_void_p)),
    "ampc_random_uniform": (None, c_int64, c_int64, c_int64, c_void_p, c_size_t),
}


def _raise_if_set(error: int | None, *_: object) -> None:
    if error:
        message = library().ampc_error_message(error).decode(errors="replace")
        library().ampc_error_destroy(error)
        raise Error(message.rstrip())


@functools.cache
def library() -> ctypes.CDLL:
    """libampc, whose fallible functions raise `Error`."""
    path = Path(__file__).parents[1] / "lib" / "libampc.so"
    try:
        loaded = ctypes.CDLL(str(path.resolve()))
    except OSError as cause:
        raise Error(f"cannot load ampc's library: {cause}. In a checkout, run tools/dev build.") from cause
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, name)
        function.argtypes = arguments
        function.restype = c_void_p if result is _FALLIBLE else result
        if result is _FALLIBLE:
            function.errcheck = _raise_if_set
    return loaded
