"""What the latest `initialize` set up. Apex's interface has no object to keep it in."""

import warnings
from dataclasses import dataclass, field
from weakref import WeakSet

import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from ampc._distributed.ranks import Ranks
from ampc._errors import FallbackWarning, error_at_user_line, user_line
from ampc.amp._buffers import StagedBuffers
from ampc.amp._models import ServedModel
from ampc.amp._policy import Policy
from ampc.amp._scaler import Backward, Scaler


@dataclass
class State:
    is_initialized: bool = False
    # None if `initialize` was called with `enabled=False`, or not at all.
    policy: Policy | None = None
    scalers: list[Scaler] = field(default_factory=list)
    verbosity: int = 1
    # The models of this and of earlier calls of `initialize`.
    models: WeakSet[ServedModel] = field(default_factory=WeakSet)
    # The global forward hook with which `amp.init`, which is given no model, finds models.
    search: RemovableHandle | None = None
    buffers: StagedBuffers = field(default_factory=StagedBuffers)
    # One for each `scale_loss` block that is open, oldest first.
    open_backwards: list[Backward] = field(default_factory=list)
    # The ranks of `process_group`, or else of a `DistributedDataParallel`.
    ranks: Ranks | None = None
    has_checked_compilation: bool = False

    def require_initialized(self, caller: str) -> None:
        if not self.is_initialized:
            raise error_at_user_line(f"call amp.initialize before amp.{caller}")

    def start(self, policy: Policy | None, scalers: list[Scaler], ranks: Ranks | None = None) -> None:
        if self.search is not None:
            self.search.remove()
        self.is_initialized, self.has_checked_compilation, self.search = True, False, None
        self.policy, self.scalers, self.ranks = policy, scalers, ranks

    def deactivate(self) -> None:
        """Leaves the models as they were before `initialize`."""
        for model in list(self.models):
            model.release()
        self.start(None, [])

    def agreeing_ranks(self) -> Ranks | None:
        """The ranks that must agree on each skip and scale, or None in a single process."""
        if self.ranks is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            return Ranks(dist.group.WORLD)  # type: ignore[arg-type]
        return self.ranks

    def warn_unless_compiled(self) -> None:
        """Warns once if nothing has been compiled. It is called before the first backward pass or update."""
        if self.has_checked_compilation or self.policy is None:
            return
        self.has_checked_compilation = True
        if not any(model.forward.has_trained for model in self.models):
            file, line = user_line()
            text = (
                f"{file}:{line}: nothing was compiled for this loss, so it trains in PyTorch's f32. ampc compiles the "
                "matrix ops within the calls and methods of the modules that were passed to amp.initialize, and not "
                "those of a copy"
            )
            warnings.warn_explicit(text, FallbackWarning, file, line)


STATE = State()
