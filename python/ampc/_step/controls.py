"""The counts and the scale that steer training, which both compiled steps and the host's updates advance."""

import enum
from collections.abc import Mapping

import torch
from torch import Tensor

from ampc._native.library import Role
from ampc._native.runtime import Program, Slot, Trainer

# As in include/ampc/ABI/StateNames.h.
SEED, COUNTER, SCALE, GROWTH_TRACKER = "amp:seed", "amp:counter", "amp:scale", "amp:growth_tracker"
WINDOW, WINDOW_CONDITION = "amp:window", "amp:spoiled"
COUNTS = (SEED, COUNTER, GROWTH_TRACKER, WINDOW, WINDOW_CONDITION)


class WindowCondition(enum.IntEnum):
    """The values of `WINDOW_CONDITION`: whether an update will be skipped, and why."""

    CLEAN = 0
    # No loss scale would have helped, so the scale stays.
    NON_FINITE_FORWARD = 1
    OVERFLOWED = 2

    def then(self, later: "WindowCondition") -> "WindowCondition":
        """The window's condition after one more micro-batch."""
        return later if later is WindowCondition.NON_FINITE_FORWARD or self is WindowCondition.CLEAN else self


class Controls:
    """A control lives in the trainer once a program has declared it. Until then its value is kept here."""

    def __init__(self, trainer: Trainer, values: Mapping[str, Tensor], initial_scale: float = 1) -> None:
        self._trainer, self._initial_scale = trainer, initial_scale
        self._waiting = dict(values)
        self._slots: dict[str, Slot] = {}

    def hand_over(self, program: Program) -> None:
        """Moves the controls that a newly loaded program declares into the trainer."""
        for slot in program.slots[Role.CONTROL]:
            if slot.name == SCALE or slot.name in COUNTS:
                self._slots[slot.name] = slot
                if slot.name in self._waiting:
                    self._trainer.write(slot.name, self._waiting.pop(slot.name))

    def _read(self, name: str) -> Tensor | None:
        if name not in self._slots:
            return self._waiting.get(name)
        self._trainer.follow_stream()
        return self._trainer.read(self._slots[name])

    def count(self, name: str) -> int:
        return int(self._read(name) or 0)

    @property
    def scale(self) -> float:
        return float(self._read(SCALE) or self._initial_scale)

    def write(self, name: str, number: float) -> None:
        value = torch.tensor(number, dtype=torch.float32 if name == SCALE else torch.int64, device="cpu")
        if name in self._slots:
            self._trainer.follow_stream()
            self._trainer.write(name, value)
        else:
            self._waiting[name] = value

    def read_all(self) -> dict[str, Tensor]:
        found = {name: self._read(name) for name in (*self._waiting, *self._slots)}
        return {name: value.clone() for name, value in found.items() if value is not None}

    def write_all(self, values: Mapping[str, Tensor]) -> None:
        """The controls that are not given go back to their initial values."""
        self._waiting = {}
        for name in self._slots.keys() - values.keys():
            self.write(name, self._initial_scale if name == SCALE else 0)
        for name, value in values.items():
            self.write(name, value.item())
