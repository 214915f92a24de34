"""Settings of PyTorch's back ends that `check` changes while it runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ampc._switches import CountedSwitch, without


def _restore_precision(owner: Any, before: str) -> None:
    """A value that was inherited from a more general setting must go on following that."""
    owner.fp32_precision = "none"
    if owner.fp32_precision != before:
        owner.fp32_precision = before


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    backends: Any = torch.backends
    owners = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    owners += [backends.cudnn.conv, backends.cudnn.rnn] if torch.cuda.is_initialized() else []
    reduced = [(owner, owner.fp32_precision) for owner in owners if owner.fp32_precision not in ("none", "ieee")]
    with contextlib.ExitStack() as undo:
        for owner, before in reduced:
            undo.callback(_restore_precision, owner, before)
        # PyTorch has an older setting too. It refuses to tell that one while the two disagree.
        with contextlib.suppress(RuntimeError):
            if (older := torch.get_float32_matmul_precision()) != "highest":
                for owner in owners[:2]:
                    undo.callback(_restore_precision, owner, owner.fp32_precision)
                undo.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        for owner, _ in reduced:
            owner.fp32_precision = "ieee"
        yield


# PyTorch may otherwise round the operands of an f32 matrix op to TF32 or bf16.
FULL_PRECISION = CountedSwitch(_full_precision)
# Its 16-bit LSTM needs instructions that many processors lack.
WITHOUT_ONEDNN = without(torch.backends.mkldnn)
