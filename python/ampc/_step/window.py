"""What the host knows of an accumulation window."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from ampc._model.backups import Backups
from ampc._model.inventory import Buffer


@dataclass
class Window:
    """Its sums lie in the session."""

    # The number of its calls so far, and the names of the parameters that got a gradient in any of those.
    position: int = 0
    trained: set[str] = field(default_factory=set)
    backups: Backups = field(default_factory=Backups)
    # From a checkpoint, by the buffer's name. They wait for the next call, as the model may be loaded in between.
    # Version 2 has the running values, while the model has those to go back to.
    loaded_backups: dict[str, Tensor] = field(default_factory=dict)
    loaded_running_values: dict[str, Tensor] = field(default_factory=dict)

    def resume(self, buffers: Iterable[Buffer]) -> None:
        """Before a call."""
        if not self.position:
            self.backups = Backups()
        self.backups.drop_overwritten(buffers)
        if not self.loaded_backups and not self.loaded_running_values:
            return
        self.backups.adopt(self.loaded_backups, buffers)
        for buffer in buffers:
            if buffer.name in self.loaded_running_values and buffer.tensor is not None:
                self.backups.before_write(buffer, buffer.tensor)
                buffer.tensor.data.copy_(self.loaded_running_values[buffer.name])
        self.loaded_backups, self.loaded_running_values = {}, {}
