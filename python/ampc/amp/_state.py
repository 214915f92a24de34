"""What the latest `initialize` set up. Apex's interface has no object to keep it in."""

from dataclasses import dataclass, field

from ampc._errors import error_at_user_line
from ampc._ranks import Ranks
from ampc.amp._buffers import StagedBuffers
from ampc.amp._policy import Policy
from ampc.amp._scaler import Backward, Scaler


@dataclass
class State:
    is_initialized: bool = False
    # None unless it is enabled.
    policy: Policy | None = None
    scalers: list[Scaler] = field(default_factory=list)
    buffers: StagedBuffers = field(default_factory=StagedBuffers)
    # One for each `scale_loss` block that is open, oldest first.
    open_backwards: list[Backward] = field(default_factory=list)
    # Those that must agree on each skip and scale.
    ranks: Ranks | None = None

    def require_initialized(self, caller: str) -> None:
        if not self.is_initialized:
            raise error_at_user_line(f"call amp.initialize before amp.{caller}")


STATE = State()
