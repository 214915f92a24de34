"""Writes a step's module and state to a folder, for `amp-run` and C hosts.

The loss function reads sizes as plain integers, and no Python checks an export at a new shape. So a size stays open
only if recordings at several other sizes all make the same calls, with numbers that one set of formulas explains.
"""

import bisect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ampc._capture.cache import shapes_of
from ampc._capture.named_symbols import NamedSymbols
from ampc._errors import Error, user_line
from ampc._lazy.scripts import Script
from ampc._lazy.sizes import Formula
from ampc._lazy.tree import Fork, Tree
from ampc._model import pytree
from ampc._model.inventory import Inventory
from ampc._native.library import Role
from ampc._native.runtime import Program
from ampc._step.batch_sizes import OpenSizes, Shapes
from ampc._step.loop import Loop
from ampc._step.schedule import tabulate
from ampc._step.standalone import Exported, exported_call, exported_module, lone_operands


@dataclass(frozen=True)
class _Probe:
    """What the loss function did at one shape."""

    sizes: dict[str, int]
    end: Fork
    numbers: list[Any]
    metas: dict[int, Any]
    outside: list[Tensor]

    def require_same(self, end: Fork, script: Script, outside: Sequence[Tensor]) -> None:
        where = "at " + ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        if self.end is not end:
            raise Error(f"{where} the loss function makes other calls")
        for node in script.nodes:
            for given, used in zip(script.numbers[node.numbers], self.numbers[node.numbers], strict=True):
                if repr(given(self.metas) if isinstance(given, Formula) else given) != repr(used):
                    raise Error(f"{where}, {node.site.file}:{node.site.line} passes {used}, which no formula gives")
        if len(outside) != len(self.outside) or not all(map(_is_same, outside, self.outside)):
            raise Error(f"{where} the loss function uses other tensors from outside the batch")


def _is_same(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _resized(batch: tuple[Any, ...], shapes: Shapes) -> Any:
    """Python may read none of its values, so they do not matter."""
    tensors: list[Tensor] = []
    structure = pytree.flatten(batch, tensors)
    pairs = zip(tensors, shapes, strict=True)
    return pytree.unflatten(structure, (x if x.shape == shape else x.new_zeros(shape) for x, shape in pairs))


def _probe(loop: Loop, batch: tuple[Any, ...], sizes: OpenSizes, shapes: Shapes, tree: Tree) -> _Probe:
    with exported_call(loop, _resized(batch, shapes), tree) as call:
        tape, outside = call.recorder.tape, lone_operands(call)[0].loose[len(call.positions) :]
        return _Probe(sizes.values_in(shapes), tape.end, list(tape.numbers), dict(enumerate(tape.metas)), outside)


def _least_sizes(loop: Loop, batch: tuple[Any, ...], sizes: OpenSizes, tree: Tree) -> dict[str, int]:
    """The least value of each size at which the loss function makes the same calls as for `batch`.

    PyTorch treats sizes of 0 and 1 apart. So the least is 2, or more if the size shrinks: 3 for `tokens[:, :-1]`.
    """

    def end_at(values: dict[str, int]) -> Fork:
        with exported_call(loop, _resized(batch, sizes.shapes_with(values)), tree) as call:
            return call.recorder.tape.end

    end = end_at({})

    def least(name: str, example: int) -> int:
        def is_alike(value: int) -> bool:
            try:
                return end_at({name: value}) is end
            except Exception:  # The model may refuse a size that is made up.
                return False

        return 2 if is_alike(2) else bisect.bisect_left(range(example), True, lo=3, key=is_alike)

    return {name: least(name, example) for name, example in sizes.values_in(sizes.example).items()}


def _symbolic_module(loop: Loop, batch: tuple[Any, ...], sizes: OpenSizes) -> Exported:
    tree, probes = Tree(), []
    least = _least_sizes(loop, batch, sizes, tree)
    for shapes in sizes.probes(least):
        try:
            probes.append(_probe(loop, batch, sizes, shapes, tree))
        except Exception:  # The model may refuse a size that is made up.
            if shapes in sizes.seen:
                raise
    for name, size in sizes.values_in(sizes.example).items():
        if all(probe.sizes[name] == size for probe in probes):
            raise Error(f"the loss function fails when just {name} changes")
    with exported_call(loop, batch, tree) as call:
        (operands, assigned), count = lone_operands(call), len(call.positions)
        for probe in probes:
            probe.require_same(call.recorder.tape.end, operands.script, operands.loose[count:])
        dims = {name: [(call.positions.index(at), dim) for at, dim in dims] for name, dims in sizes.dims.items()}
        symbols = NamedSymbols(shapes_of(operands.loose), dims)
        forward = operands.capture(call.inventory, symbols, list(assigned), count)
    return Exported.of(loop, call, replace(forward, lines=symbols.complete(forward.lines, least)), operands.loose)


def _compile(loop: Loop, batch: tuple[Any, ...], sizes: OpenSizes) -> tuple[Program, Exported]:
    fixed = exported_module(loop, batch)
    if sizes.dims:
        try:
            symbolic = _symbolic_module(loop, batch, sizes)
            return Program(symbolic.source, loop.lone_options), symbolic
        except Exception as error:  # Code that needs a plain number fails in many ways.
            warnings.warn_explicit(f"the export takes only this batch's shapes: {error}", UserWarning, *user_line())
    return Program(fixed.source, loop.lone_options), fixed


def export(loop: Loop, batch: tuple[Any, ...], sizes: OpenSizes, updates: int, place: Path) -> None:
    program, (source, outside, rules) = _compile(loop, batch, sizes)
    session, slots = loop.model.session.unsharded(), program.slots[Role.INPUT]
    inventory = Inventory(loop.model.inventory.model, loop.model.inventory.optimizers, gives_gradients=False)
    extras = dict(zip(slots[len(slots) - len(outside) :], outside, strict=True))
    for slot, table in tabulate(loop.schedulers, inventory, rules, program, updates).items():
        extras[replace(slot, name=f"{slot.name}:schedule", shape=tuple(table.shape))] = table
    partial = place / "model.mlir.partial"
    place.mkdir(parents=True, exist_ok=True)
    partial.write_text(source, encoding="utf-8")
    try:
        session.prepare(program, inventory, rules)
        session.save(program, inventory, place / "state.safetensors", extras, loop.model.window.backups.values())
    finally:
        session.unload(program)
    partial.replace(place / "model.mlir")
