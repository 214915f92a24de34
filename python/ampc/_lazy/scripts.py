"""Turns a tape into a function of tensors that can be traced, and that serves later tapes which end at its node."""

from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._capture.derivatives import distinguish
from ampc._capture.sites import given_site
from ampc._capture.strides import dimension_order
from ampc._capture.symbols import Dim
from ampc._lazy.arguments import decode
from ampc._lazy.effects import TRACED_FORMS, Refusal
from ampc._lazy.functions import Function, name_of
from ampc._lazy.gradients import differentiated_slots
from ampc._lazy.meta import Meta
from ampc._lazy.scalars import scalar_dtype, tensor_form
from ampc._lazy.sizes import Formula, History, formula_for
from ampc._lazy.tape import Tape, outputs_of_draw, results_of
from ampc._lazy.tree import Node, Tree
from ampc._native.runtime import dense_copy

_REMEMBERED_CALLS, _MOST_SCRIPTS, _MOST_BINDINGS = 8, 64, 1024
# A number that no input can stand for takes a program for each value, up to so many. It may take more if it follows
# from the shapes, since those mostly come back.
_MOST_FREE_VALUES, _MOST_VALUES = 3, 24


class Scalar(NamedTuple):
    """An element of the input that holds the changing numbers of its type."""

    dtype: torch.dtype
    element: int


@dataclass(frozen=True, eq=False)
class Script:
    """Its inputs are the tape's externals, what its calls have drawn already, and the changing numbers."""

    nodes: Sequence[Node]
    numbers: Sequence[Any]
    forms: Mapping[Node, Function]
    # Whether each external required a gradient, by slot.
    externals: Mapping[int, bool]
    draws: Collection[int]
    scalar_dtypes: Sequence[torch.dtype]
    metas: Sequence[Meta]
    bases: Sequence[int]
    outputs: tuple[int, ...]

    def _call(self, node: Node, values: dict[int, Tensor], scalars: Mapping[torch.dtype, Tensor]) -> None:
        def number(given: Any) -> Any:
            if isinstance(given, Scalar):
                return scalars[given.dtype][given.element]
            return given(values) if isinstance(given, Formula) else given

        operands = [values[slot] for slot in node.operands]
        args, options = decode(node.tokens, operands, [number(given) for given in self.numbers[node.numbers]])
        function = self.forms.get(node) or TRACED_FORMS.get(node.function, node.function)
        # A trace takes its inputs for dense, so it may get a view where the real strides call for a copy.
        may_be_view = len(operands) == 1 and self.bases[node.operands[0]] in self.externals
        for slot, result, kind in results_of(node, function(*args, **options)):
            if kind == "fresh" and (may_be_view or any(result is operand for operand in operands)):
                result = result.clone()
            values[slot] = result.to(self.metas[slot].dtype) if node in self.forms else result

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        remaining = iter(inputs)
        values = {slot: next(remaining) for slot in self.externals}
        drawn = {position: [next(remaining) for _ in outputs_of_draw(self.nodes[position])] for position in self.draws}
        scalars = dict(zip(self.scalar_dtypes, remaining, strict=True))
        for slot, requires_grad in self.externals.items():
            if values[slot].requires_grad and not requires_grad:
                values[slot] = values[slot].detach()
        differentiated = differentiated_slots(self.nodes, self.bases)
        for position, node in enumerate(self.nodes):
            with given_site(node.site), torch.set_grad_enabled(node.site.tracks_gradients):
                if position not in drawn:
                    self._call(node, values, scalars)
                    for slot in sorted(differentiated.get(position, ())):
                        distinguish(values[slot])
                    continue
                for slot, tensor in zip(outputs_of_draw(node), drawn[position], strict=True):
                    values[slot] = tensor.clone() if slot in node.results else values[slot].copy_(tensor)
        return [values[slot] for slot in self.outputs]


def _kind(meta: Meta) -> Hashable:
    """All that a trace takes from an external but its sizes. An empty one is a constant, sizes and all."""
    order = dimension_order(meta.shape, meta.strides) if meta.shape.numel() else (None, meta.shape)
    return meta.dtype, meta.device, meta.requires_grad, order


class _Sight(NamedTuple):
    """One call's sizes by slot, and its numbers."""

    shapes: list[torch.Size]
    numbers: list[Any]


class Scripts:
    """Those of one node, with what its calls have shown about their sizes and numbers."""

    def __init__(self, device: torch.device, tree: Tree) -> None:
        self._device, self._tree = device, tree
        # The first and the latest calls that differed, by the ranks of their tensors.
        self._sights: dict[Hashable, tuple[_Sight, deque[_Sight]]] = {}
        # The numbers that have become inputs, by their positions on the tape.
        self._scalars: list[int] = []
        self._forms: dict[Node, Function] = {}
        self._constants: dict[int, set[Any]] = {}
        self._kept: set[int] = set()
        self._bindings: dict[Hashable, Script] = {}
        self._scripts: OrderedDict[Hashable, Script] = OrderedDict()
        # The dimensions of the externals that have changed, by slot.
        self.varying: set[Dim] = set()

    @staticmethod
    def of(tape: Tape, tree: Tree, device: torch.device) -> "Scripts":
        end = tape.end
        assert isinstance(end, Node)
        if end.scripts is None:
            end.scripts = Scripts(device, tree)
            tree.note_new_path(tape.count_products())
        return end.scripts

    def ever_kept(self, slots: Collection[int]) -> list[int]:
        """Which placeholders are alive may depend on the garbage collector, and must not choose the program."""
        self._kept.update(slots)
        return sorted(self._kept)

    def _binding(self, tape: Tape, outputs: tuple[int, ...]) -> Hashable:
        numbers = tape.numbers.copy()
        for position in self._scalars:
            numbers[position] = None
        return tuple(tape.external_metas), tuple(numbers), tuple(tape.draws), outputs

    def script_for(self, tape: Tape, outputs: tuple[int, ...]) -> tuple[Script, list[Tensor]]:
        """The script, and its inputs after the externals."""
        script = self._bindings.get(self._binding(tape, outputs))
        if script is None:
            script = self._learn(tape, outputs)
            if len(self._bindings) > _MOST_BINDINGS:
                self._bindings.clear()
            self._bindings[self._binding(tape, outputs)] = script
        inputs = [tensor for position in script.draws for tensor in tape.draws[position]]
        for dtype in script.scalar_dtypes:
            changing = (tape.numbers[position] for position in self._scalars)
            host = torch.tensor([x for x in changing if scalar_dtype(x) == dtype], dtype=dtype, device="cpu")
            inputs.append(host if host.device == self._device else dense_copy(host, dtype, self._device))
        return script, inputs

    def _remember(self, tape: Tape) -> list[_Sight]:
        sight = _Sight([meta.shape for meta in tape.metas], tape.numbers)
        first, latest = self._sights.setdefault(tuple(map(len, sight.shapes)), (sight, deque(maxlen=_REMEMBERED_CALLS)))
        if sight is not first:
            latest.append(sight)
        return [first, *latest]

    def _varying_sizes(self, tape: Tape, sights: Sequence[_Sight]) -> dict[History, Dim]:
        """For each way in which a size has varied, the first slot to show it. Externals are known from the start."""
        sizes: dict[History, Dim] = {}
        for slot in (*tape.externals, *range(len(tape.metas))):
            is_external = slot in tape.externals
            marked = _torch_private.autograd.marked_dynamic(tape.externals[slot]) if is_external else []
            for dim, history in enumerate(zip(*(sight.shapes[slot] for sight in sights), strict=True)):
                if (len(set(history)) > 1 or dim in marked) and slot not in tape.packed:
                    sizes.setdefault(history, (slot, dim))
                    if is_external:
                        self.varying.add((slot, dim))
        return sizes

    def _make_input(self, tape: Tape, node: Node, position: int) -> bool:
        form = tensor_form(tape, node, {*self._scalars, position}, self._device)
        if form is not None:
            self._forms[node] = form
            self._scalars.append(position)
            self._bindings.clear()
        return form is not None

    def _is_too_restless(self, tape: Tape, position: int, sights: Sequence[_Sight]) -> bool:
        values = self._constants.setdefault(position, set())
        values.update(sight.numbers[position] for sight in sights)
        alike = (s for s in sights if all(s.shapes[slot] == sights[-1].shapes[slot] for slot in tape.externals))
        return len({sight.numbers[position] for sight in alike}) > _MOST_FREE_VALUES or len(values) > _MOST_VALUES

    def _explain_numbers(self, tape: Tape) -> list[Any]:
        """Each number as a constant, a formula or an element of an input."""
        sights, numbers = self._remember(tape), tape.numbers.copy()
        sizes, has_refused = self._varying_sizes(tape, sights), False
        histories = list(zip(*(sight.numbers for sight in sights), strict=True))
        scalars, next_slot = set(self._scalars), 0
        for node in tape.nodes:
            for position in range(node.numbers.start, node.numbers.stop):
                history = histories[position]
                if position in scalars or (len(set(history)) == 1 and history not in sizes):
                    continue
                known = {key: dim for key, dim in sizes.items() if dim[0] < next_slot or dim[0] in tape.externals}
                if type(history[0]) is int and (formula := formula_for(history, known)):
                    numbers[position] = formula
                elif len(set(history)) == 1 or self._make_input(tape, node, position):
                    continue
                # Its result then comes from outside, and may well explain the numbers after it.
                elif self._is_too_restless(tape, position, sights) and not has_refused:
                    reason = f"a number that is passed to {name_of(node.function)} keeps changing"
                    node.edge.refuse(Refusal(reason))
                    has_refused = True
            next_slot = max((slot + 1 for slot in node.results if slot is not None), default=next_slot)
        counts = dict.fromkeys((torch.float32, torch.int64), 0)
        for position in self._scalars:
            dtype = scalar_dtype(tape.numbers[position])
            numbers[position] = Scalar(dtype, counts[dtype])
            counts[dtype] += 1
        return numbers

    def _note_preparation(self, tape: Tape, numbers: list[Any]) -> None:
        """Of a new script, whose numbers may differ from the latest one's before the first weight."""
        end = next((node.numbers.start for node in tape.nodes if node.has_weight), len(numbers))
        if self._scripts and next(reversed(self._scripts.values())).numbers[:end] != numbers[:end]:
            self._tree.note_preparation(0, has_changed=True)

    def _learn(self, tape: Tape, outputs: tuple[int, ...]) -> Script:
        numbers, draws = self._explain_numbers(tape), tuple(tape.draws)
        key = tuple(numbers), tuple(map(_kind, tape.external_metas)), draws, outputs
        if key not in self._scripts:
            self._note_preparation(tape, numbers)
            externals = dict(zip(tape.externals, (meta.requires_grad for meta in tape.external_metas), strict=True))
            dtypes = list(dict.fromkeys(number.dtype for number in numbers if isinstance(number, Scalar)))
            parts = list(tape.nodes), numbers, dict(self._forms), externals, draws, dtypes, tape.metas, tape.bases
            self._scripts[key] = Script(*parts, outputs)
            if len(self._scripts) > _MOST_SCRIPTS:
                self._scripts.popitem(last=False)
        return self._scripts[key]
