"""All that ampc needs to know about a PyTorch device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ampc._errors import Error


@dataclass(frozen=True)
class Backend:
    # The device of a trainer, and the target of its programs.
    name: str
    target: str
    # What kernels assume of an address, beyond its element's size.
    alignment: int = 1
    # The handle of the stream to queue work on. None if a step is over when its call returns.
    current_stream: Callable[[], int] | None = None
    # Gives that many bytes, for use on that stream. None if the runtime allocates for itself.
    allocate: Callable[[int], Tensor] | None = None


def target_for(capability: int) -> str:
    return "sm_90" if capability >= 90 else "sm_89" if capability == 89 else "sm_80"


@functools.cache
def backend_of(device: torch.device) -> Backend:
    if device.type == "cpu":
        return Backend("cpu", "cpu")
    if device.type != "cuda":
        raise Error(f"the model is on {device}, but ampc runs on the CPU and on CUDA devices")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise Error(f"{device} has compute capability {major}.{minor}, but ampc needs 8.0 or later")
    return Backend(
        name=str(device),
        target=target_for(10 * major + minor),
        alignment=16,
        current_stream=lambda: torch.cuda.current_stream(device).cuda_stream,
        allocate=lambda size: torch.empty(size, dtype=torch.uint8, device=device),
    )
