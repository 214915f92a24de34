"""Remembers whether a step's calls leave checkpoints, custom Functions and `autograd.grad` to PyTorch."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass
class AutogradMode:
    """They are recorded until a call turns out to need pieces, which can hold none of them."""

    is_in_pytorch: bool = False
    # The read that made a call need pieces, while it may yet prove to be one call's, as in an initialization.
    passing_read: str | None = None
    has_returned: bool = False

    def leave_to_pytorch(self, read: str | None = None) -> None:
        may_pass = not self.has_returned and not self.is_in_pytorch
        self.is_in_pytorch, self.passing_read = True, read if may_pass else None

    def note_reads(self, reads: Collection[str]) -> None:
        """After a call that has left them to PyTorch."""
        if self.passing_read is not None and self.passing_read not in reads:
            self.is_in_pytorch, self.passing_read, self.has_returned = False, None, True
