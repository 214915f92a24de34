"""The owner of a recorder."""

from collections.abc import Sequence

from torch import Tensor

from ampc._errors import Error
from ampc._lazy.tape import Tape


class Listener:
    """Hears what a recorder does outside its tape."""

    def before_write(self, targets: Sequence[Tensor] | None) -> None:
        """None stands for any tensor."""

    def before_read(self, tape: Tape, operands: Sequence[Tensor] | None, reason: str) -> None:
        """Before PyTorch runs a call on the values of those. None stands for any tensor."""

    def before_backward(self) -> None:
        """Before the user's own backward pass."""

    def before_split(self, cause: Error) -> None:
        """Before matrix work is cut off from the rest."""

    def earlier_gradient(self, parameter: Tensor) -> Tensor | None:
        """What earlier calls have added up for a parameter, outside its `.grad`."""
        return None
