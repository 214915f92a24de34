"""Runs copies of the schedulers ahead, and gives each hyperparameter's value for each of the coming updates."""

import contextlib
import copy
import warnings
from array import array
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ampc._errors import error_at_user_line, user_line
from ampc._model import optim
from ampc._model.dry_run import dry_run
from ampc._model.inventory import Inventory
from ampc._native.library import Role
from ampc._native.runtime import Program, Slot
from ampc._update.rule import Rule


@contextlib.contextmanager
def _restoring_groups(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    saved = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]
    try:
        # A scheduler writes a rate that is a tensor in place.
        for group, _ in saved:
            group.update({key: value.detach().clone() for key, value in group.items() if isinstance(value, Tensor)})
        yield
    finally:
        for group, before in saved:
            group.clear()
            group.update(before)


class _Hyperparameters:
    """Reads the values that the session would write to a program's hyperparameters."""

    def __init__(self, inventory: Inventory, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._built_in = {index: each for index, each in enumerate(inventory.groups) if optim.is_built_in(each[0])}
        self._structure = self._read_structure()

    def _read_structure(self) -> list[object]:
        return [optim.structure(*each) for each in self._built_in.values()]

    def read(self) -> dict[str, float] | None:
        """By the slot's name. None once an optimizer needs another program."""
        if self._read_structure() != self._structure or not all(rule.follow_groups() for rule in self._rules):
            return None
        return {
            f"{optim.group_name(index)}:{key}": number
            for index, each in self._built_in.items()
            for key, number in optim.hyperparameters(*each).items()
        } | {name: number for rule in self._rules for name, number in rule.hyperparameters().items()}


def _run_ahead(
    schedulers: Sequence[LRScheduler], numbers: _Hyperparameters, updates: int
) -> Iterator[dict[str, float]]:
    for update in range(updates):
        try:
            for scheduler in schedulers if update else ():
                scheduler.step()
        except Exception:  # That ends a training loop too, as OneCycleLR does after its last step.
            return
        values = numbers.read()
        if values is None:
            raise error_at_user_line(
                f"after {update} updates the scheduler changes the optimizer's rule, as by turning weight decay on or "
                f"off, but an export is one program. Pass updates={update}, or keep that number away from zero"
            )
        yield values


def tabulate(
    schedulers: Sequence[LRScheduler], inventory: Inventory, rules: Sequence[Rule], program: Program, updates: int
) -> dict[Slot, Tensor]:
    """The tables of the hyperparameters that change. It leaves the schedulers and the optimizers as they are."""
    numbers, scheduled = _Hyperparameters(inventory, rules), [scheduler.optimizer for scheduler in schedulers]
    if any("initial_lr" in each.param_groups[0] for each in inventory.optimizers if each not in scheduled):
        message = "an optimizer has a scheduler that compile_step was not given, so its rate is constant in the export"
        warnings.warn_explicit(message, UserWarning, *user_line())
    if not schedulers:
        return {}
    slots = {slot.name: slot for slot in program.slots[Role.HYPERPARAMETER]}
    tables = {name: array("f") for name in slots}
    shared = {id(each): each for each in (*scheduled, *inventory.modules, *inventory.tensors.values())}
    with _restoring_groups(scheduled), dry_run(inventory.model, inventory.device), warnings.catch_warnings():
        # PyTorch warns of a scheduler that steps before its optimizer has.
        warnings.simplefilter("ignore")
        for values in _run_ahead(copy.deepcopy(schedulers, shared), numbers, updates):
            for name, table in tables.items():
                table.append(values[name])
    # A traced rule keeps the numbers that it has last computed from the groups.
    numbers.read()
    found = {slots[name]: torch.frombuffer(table, dtype=torch.float32) for name, table in tables.items()}
    # A schedule that overflows ends there, as the step would with an error.
    length = min((int(table.isfinite().cumprod(0).sum()) for table in found.values()), default=0)
    changing = [slot for slot, table in found.items() if (table[:length] != table[0]).any()]
    # Even if none changes, one table must tell how far that is known to hold.
    return {slot: found[slot][:length] for slot in changing or list(found)[:1]}
