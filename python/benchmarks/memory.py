"""How much memory this process holds."""

import ctypes
import gc
import re
from pathlib import Path

_M_MMAP_THRESHOLD = -3


def _status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0]) / 1024


def resident_mib() -> float:
    return _status_mib("VmRSS")


def peak_resident_mib() -> float:
    return _status_mib("VmHWM")


def release_free_memory() -> None:
    """From now on the allocator keeps little that is free, so that what is resident is what is in use."""
    gc.collect()
    process = ctypes.CDLL(None)
    if hasattr(process, "MallocExtension_ReleaseFreeMemory"):
        process.MallocExtension_SetNumericProperty(b"tcmalloc.aggressive_memory_decommit", ctypes.c_size_t(1))
        process.MallocExtension_ReleaseFreeMemory()
    else:
        process.mallopt(_M_MMAP_THRESHOLD, 64 << 10)
        process.malloc_trim(0)


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5", encoding="ascii")
