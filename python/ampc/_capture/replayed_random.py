"""Gives eager PyTorch the random numbers of a compiled program."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from ampc._capture.random import RANDOM_OPS
from ampc._errors import error_at_user_line
from ampc._native.runtime import random_uniform
from ampc._switches import WITHOUT_CUDNN
from ampc._torch_private.autograd import TorchDispatchMode, heeding_lazy_signs


class _SameRandomNumbers(TorchDispatchMode):
    def __init__(self, seed: int, counter: int, streams: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._key = seed, counter
        self._unused = iter(streams)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = kwargs or {}, op.overloadpacket.__name__
        if name == "rand":
            stream = next(self._unused, None)
            if stream is None:
                raise error_at_user_line("eager PyTorch draws random numbers here, but the captured step does not")
            return random_uniform(*self._key, stream, args[0]).to(options.get("device"), options.get("dtype"))
        if name in RANDOM_OPS:
            with self:
                return RANDOM_OPS[name](*args, **options)
        with heeding_lazy_signs():
            return op(*args, **options)


@contextlib.contextmanager
def same_random_numbers(seed: int, counter: int, streams: Sequence[int]) -> Iterator[None]:
    """Each random op in turn gets the numbers of the next stream. Attention can be differentiated twice."""
    # The fused attention kernels draw their dropout masks out of reach.
    with sdpa_kernel(SDPBackend.MATH), WITHOUT_CUDNN, _SameRandomNumbers(seed, counter, streams):
        yield
