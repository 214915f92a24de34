"""Runs a whole program again without its loss function, where that is proven to repeat and to have no effects."""

import contextlib
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._lazy.meta import Meta, meta_of
from ampc._lazy.purity import Guards, NotProvenError, Witness, is_constant
from ampc._model import optim, pytree
from ampc._model.overlap import storage_of
from ampc._step.loop import Loop
from ampc._step.loss_call import LossCall
from ampc._step.probing import is_probe_due
from ampc._step.result import StepResult
from ampc._step.whole import Operands, Planned, kept_bases
from ampc._step.whole_call import run_planned


def _is_plain(structure: pytree.Structure) -> bool:
    """Whether Python could neither change it, nor tell it from an equal one."""
    form, kind, *parts = structure
    if form in ("sequence", "mapping"):
        items = parts if form == "sequence" else [item for _, item in parts]
        return kind in (tuple, list, dict) and all(map(_is_plain, items))
    return form in ("tensor", "float") or (form == "plain" and is_constant(parts[0]))


def _is_watched() -> bool:
    """A debugger, a profiler or a mode would miss the Python."""
    return bool(
        sys.gettrace()
        or sys.getprofile()
        or _torch_private.autograd.has_function_mode()
        or _torch_private.autograd.is_observed()
    )


def _metas(tensors: list[Tensor], loop: Loop) -> list[Meta] | None:
    """None unless they are distinct ordinary tensors, apart from the model's."""
    storages = loop.model.inventory.storages
    for x in tensors:
        if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.__dict__ or storage_of(x) in storages:
            return None
    return list(map(meta_of, tensors)) if len({*map(id, tensors)}) == len(tensors) else None


class _Repeat:
    def __init__(self, loop: Loop, call: LossCall, planned: Planned, guards: Guards) -> None:
        tensors: list[Tensor] = []
        self._structure, self._metas = pytree.flatten(call.batch, tensors), _metas(tensors, loop)
        positions, forward = {id(x): at for at, x in enumerate(tensors)}, planned.plan.trace.captured
        hands_back_more = kept_bases(call) or forward.written or forward.wanting or not call.has_only_computed_extras
        is_alone = self._metas is not None and positions.keys() >= {*map(id, planned.loose)}
        if hands_back_more or not is_alone or not _is_plain(self._structure) or not _is_plain(call.extras_structure):
            raise NotProvenError
        self._positions = [positions[id(x)] for x in planned.loose]
        self._operands = replace(Operands.of(call, ()), loose=[])
        self._planned = replace(planned, loose=[], batch=())
        self._call, self._guards, self._setting = call, guards, self._read_setting(loop)
        call.recorder.tape.externals.clear()

    @staticmethod
    def _read_setting(loop: Loop) -> tuple[object, ...]:
        return loop.model.inventory, loop.whole, loop.settings, loop.options, torch.get_default_dtype()

    def suits(self, loop: Loop) -> bool:
        return self._read_setting(loop) == self._setting

    def run(self, loop: Loop, batch: tuple[Any, ...]) -> StepResult | None:
        tensors: list[Tensor] = []
        structure = pytree.flatten(batch, tensors)
        # An object of another type differs before its own `==` is asked.
        if structure != self._structure or _metas(tensors, loop) != self._metas or _is_watched():
            return None
        inventory, plan = self._call.inventory, self._planned.plan
        if not self._guards.hold() or optim.refusal(inventory.optimizers):
            return None
        if not loop.whole.is_current(self._planned, inventory) or is_probe_due(loop, plan.program):
            return None
        self._call.batch, loop.whole.latest = batch, (plan.trace.source, plan.sizes)
        planned = replace(self._planned, loose=[tensors[position] for position in self._positions], batch=batch)
        return run_planned(loop, self._call, planned, self._operands, ())


class Repeats:
    """Tries a proof once calls have used one program for a while, and ever more seldom after that."""

    def __init__(self) -> None:
        self._repeat: _Repeat | None = None
        self._plan: object = None
        self._streak, self._streak_to_prove = 0, 2
        self._witness: Witness | None = None
        self._structure: pytree.Structure = ()

    def run(self, loop: Loop, batch: tuple[Any, ...]) -> StepResult | None:
        """None if the loss function must run."""
        if self._repeat and not self._repeat.suits(loop):
            self._repeat = None
        return self._repeat.run(loop, batch) if self._repeat else None

    def watching(self, loop: Loop, call: LossCall, batch: tuple[Any, ...]) -> contextlib.AbstractContextManager[None]:
        """Surrounds the recording."""
        self._witness = None
        if self._streak < self._streak_to_prove or loop.replica is not None or _is_watched():
            return contextlib.nullcontext()
        self._streak_to_prove *= 4
        self._witness, self._structure = Witness(call.recorder), pytree.flatten(batch, [])
        return self._witness

    def note(self, loop: Loop, call: LossCall) -> None:
        """After a call that has run whole."""
        planned, witness, self._witness = loop.latest, self._witness, None
        assert isinstance(planned, Planned)
        self._streak, self._plan = self._streak + 1 if planned.plan is self._plan else 1, planned.plan
        if witness is None or call.has_left_the_tape or not _is_plain(self._structure):
            return
        with contextlib.suppress(NotProvenError):
            if self._structure == pytree.flatten(call.batch, []):
                self._repeat = _Repeat(loop, call, planned, witness.guards(loop.loss_fn, call.inventory.modules))
