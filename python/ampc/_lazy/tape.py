"""The calls that have been recorded and have not run yet, with this call's tensors and numbers."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from sys import getrefcount
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import getweakrefcount

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampc import _torch_private
from ampc._lazy.arguments import decode
from ampc._lazy.effects import Effect
from ampc._lazy.functions import call_in_pytorch
from ampc._lazy.meta import Meta
from ampc._lazy.placeholder import Placeholder, held_value, make_real, new_placeholder
from ampc._lazy.tree import Fork, Node
from ampc._switches import WITHOUT_CUDNN

if TYPE_CHECKING:
    from ampc._lazy.custom import CustomCall
    from ampc._lazy.shared import SharedObjects

# The values of slots.
Values = dict[int, Tensor]
# Work of more calls than this is not done twice for the sake of a read.
_LONGEST_PEEK = 256
_T = TypeVar("_T")


def _count_references(holder: tuple[object]) -> int:
    held = holder[0]
    return getrefcount(held)


# What `getrefcount` gives for a local name whose object only a tuple holds. It differs between releases of Python.
_UNHELD = _count_references((object(),))


def results_of(node: Node, returned: Any) -> Iterable[tuple[int, Any, str]]:
    """Each new result's slot, value and kind of source."""
    results = returned if node.outline.container else [returned]
    triples = zip(node.results, results, node.outline.sources, strict=True)
    return [(slot, result, source.kind) for slot, result, source in triples if slot is not None]


def outputs_of_draw(node: Node) -> list[int]:
    """The slots that a random call fills."""
    return [node.operands[index] for index in node.outline.written] + [s for s in node.results if s is not None]


@contextlib.contextmanager
def kernels_with_second_derivatives() -> Iterator[None]:
    """The user's code may have chosen them, but only for the time in which its calls were recorded."""
    with sdpa_kernel(SDPBackend.MATH), WITHOUT_CUDNN:
        yield


class Tape:
    def __init__(self, root: Fork) -> None:
        self.end = root
        self.nodes: list[Node] = []
        self.numbers: list[Any] = []
        # By slot: its meta, and the slot whose memory it lies in.
        self.metas: list[Meta] = []
        self.bases: list[int] = []
        # The real tensors that the calls have met, by slot, and their metas at that time.
        self.externals: Values = {}
        self.external_metas: list[Meta] = []
        self.slots: dict[int, int] = {}
        # The slots of the externals that it writes.
        self.written: list[int] = []
        # What random calls gave when PyTorch ran them for a read, by their positions. They must give that again.
        self.draws: dict[int, list[Tensor]] = {}
        # For a slot that holds rows of a packed sequence, the sequences' lengths.
        self.packed: dict[int, Tensor] = {}
        # For each external that NumPy may write, its values when it was met. `heed_numpy` takes them.
        self.guarded: dict[int, Tensor | None] = {}
        # The tensors that NumPy has written since, by the slots that now hold their earlier values.
        self.outdated: Values = {}
        # The calls of custom Functions by their positions, and the slots that Python has made require a gradient.
        self.customs: dict[int, CustomCall] = {}
        self.leaves: set[int] = set()
        # A piece can hold none of those, nor `autograd.grad`.
        self.has_autograd_call = False
        # The number of calls before those of the custom Functions' `backward`, once those are recorded.
        self.forward_length: int | None = None
        # What each of those has changed in Python, in their order.
        self.backward_changes: list[SharedObjects] = []
        self._products, self._counted = Counter[Hashable](), 0
        # Views that keep autograd's way to the externals which have been frozen since.
        self._tracked: Values = {}
        # The nodes whose spare placeholders Python has been given since `live` last looked, and the other placeholders.
        self._lenders: list[Node] = []
        self._placeholders: list[weakref.ref[Placeholder]] = []

    def bind(self, tensor: Tensor, meta: Meta) -> int:
        slot = self.slots[id(tensor)] = len(self.metas)
        self.externals[slot] = tensor
        self.external_metas.append(meta)
        self.metas.append(meta)
        self.bases.append(slot)
        return slot

    def unbind_from(self, first: int) -> None:
        """Forgets the externals of a call that was not recorded after all."""
        while len(self.metas) > first:
            self.slots.pop(id(self.externals.pop(len(self.metas) - 1)), None)
            self.guarded.pop(len(self.metas) - 1, None)
            del self.metas[-1], self.bases[-1], self.external_metas[-1]

    def release(self, tensor: Tensor) -> None:
        """Before its `requires_grad` changes. Later calls bind it anew."""
        slot = self.slots.pop(id(tensor), None)
        if slot is not None and tensor.requires_grad:
            with torch.enable_grad():
                self._tracked[slot] = tensor[...]

    def snapshot(self, slot: int) -> None:
        """Before PyTorch writes an external. The calls so far read a copy, and later ones bind it anew."""
        tensor, before = self.externals[slot], self.guarded.pop(slot, None)
        self.slots.pop(id(tensor), None)
        self.externals[slot] = tensor.detach().clone() if before is None else before.detach()

    def heed_numpy(self, slots: Iterable[int]) -> bool:
        """As `snapshot`, for those of the guarded externals that turn out to have been written. True if any has."""
        count = len(self.outdated)
        for slot in self.guarded.keys() & slots:
            tensor, before = self.externals[slot], self.guarded[slot]
            if before is None:
                with torch.enable_grad():
                    self.guarded[slot] = tensor.clone()
            elif not torch.equal(tensor, before) and not torch.allclose(tensor, before, 0, 0, equal_nan=True):
                views = {at: x for at, x in self.live().items() if self.bases[at] == slot}
                self.derive_views({slot: self.input(slot, self.metas[slot].requires_grad)}, views, views)
                self.slots.pop(id(tensor), None)
                self.externals[slot], self.outdated[slot] = before, tensor
                del self.guarded[slot]
        return len(self.outdated) > count

    def heed_numpy_in(self, tensors: Iterable[Tensor]) -> bool:
        slots = map(self.slot_of, tensors) if self.guarded else ()
        return self.heed_numpy([self.bases[slot] for slot in slots if slot is not None])

    def saving_what_numpy_writes(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds `run`. Its backward pass reads the outdated tensors as they are by then, as eager's would."""
        if not self.outdated:
            return contextlib.nullcontext()
        pairs = [(self.externals[slot], tensor) for slot, tensor in self.outdated.items()]

        def unpack(saved: Tensor) -> Tensor:
            for copy, tensor in pairs:
                if _torch_private.tensors.is_alias_of(saved, copy) and saved.dtype == copy.dtype:
                    current = torch.empty_like(copy).copy_(tensor.detach())
                    return current.as_strided(saved.shape, saved.stride(), saved.storage_offset())
            return saved

        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unpack)

    def differentiable_twice(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds `run`."""
        differentiates = self.has_autograd_call and any(node.outline.differentiates for node in self.nodes)
        return kernels_with_second_derivatives() if differentiates else contextlib.nullcontext()

    def count_products(self) -> Counter[Hashable]:
        self._products.update(node.product for node in self.nodes[self._counted :] if node.product)
        self._counted = len(self.nodes)
        return self._products

    def input(self, slot: int, requires_grad: bool) -> Tensor:
        """An external, which requires a gradient if it did when it was met."""
        tensor = self.externals[slot]
        if tensor.requires_grad == requires_grad:
            return tensor
        return self._tracked.get(slot, tensor) if requires_grad else tensor.detach()

    def inputs(self) -> Values:
        pairs = zip(self.externals, self.external_metas, strict=True)
        return {slot: self.input(slot, meta.requires_grad) for slot, meta in pairs}

    def append(self, node: Node, effect: Effect, numbers: list[Any], operands: Sequence[Tensor]) -> Any:
        """Returns what the call returns."""
        self.end = node
        self.nodes.append(node)
        self.numbers += numbers
        if not node.sources:
            return self._new_results(node, effect, operands)
        if node.spare_effect is not effect:
            pairs = enumerate(effect.metas, len(self.metas))
            node.spares, node.spare_effect = tuple(new_placeholder(meta, self, slot) for slot, meta in pairs), effect
        self.metas += effect.metas
        bases, spares, container = self.bases, node.spares, node.outline.container
        for source in node.sources:
            bases.append(bases[source] if source < len(bases) else source)
        for spare in spares:
            spare.ampc_tape = self
        self._lenders.append(node)
        # A tuple of a tuple is that very one, and Python could keep it unnoticed.
        return container([*spares]) if container else spares[0]

    @property
    def has_matrix_op(self) -> bool:
        return any(node.outline.is_matrix for node in self.nodes)

    def _new_results(self, node: Node, effect: Effect, operands: Sequence[Tensor]) -> Any:
        for index in effect.gaining_gradient:
            self._give_gradient(self.bases[node.operands[index]])
        results: list[Tensor | None] = []
        metas = iter(effect.metas)
        for slot, (kind, operand) in zip(node.results, node.outline.sources, strict=True):
            if slot is None:
                results.append(operands[operand] if kind == "same" else None)
                continue
            meta = next(metas)
            self.metas.append(meta)
            self.bases.append(slot if kind == "fresh" else self.bases[node.operands[operand]])
            placeholder = new_placeholder(meta, self, slot)
            self._placeholders.append(weakref.ref(placeholder))
            results.append(placeholder)
        container = node.outline.container
        return container(results) if container else results[0]

    def _give_gradient(self, base: int) -> None:
        for slot in range(base, len(self.bases)):
            dtype = self.metas[slot].dtype
            if self.bases[slot] == base and (dtype.is_floating_point or dtype.is_complex):
                self.metas[slot] = self.metas[slot].with_gradient()
        for placeholder in self.live().values():
            if self.metas[placeholder.ampc_slot].requires_grad and not placeholder.requires_grad:
                placeholder.requires_grad = True

    def _take_back_spares(self) -> None:
        """A node gives its placeholders up if Python still refers to one, or has set an attribute on one."""
        lenders, self._lenders = self._lenders, []
        for node in lenders:
            for spare in node.spares:
                if getrefcount(spare) > _UNHELD or getweakrefcount(spare) or len(spare.__dict__) > 2:
                    self._placeholders += map(weakref.ref, node.spares)
                    node.spares, node.spare_effect = (), None
                    break
            for spare in node.spares:
                spare.ampc_tape = None

    def live(self) -> dict[int, Placeholder]:
        """The placeholders that Python still holds, by their slots."""
        self._take_back_spares()
        if not self._placeholders:
            return {}
        held = [x for reference in self._placeholders if type(x := reference()) is Placeholder and x.ampc_tape is self]
        self._placeholders = list(map(weakref.ref, held))
        return {placeholder.ampc_slot: placeholder for placeholder in held}

    def slot_of(self, tensor: Tensor) -> int | None:
        if type(tensor) is Placeholder and tensor.ampc_tape is self:
            return tensor.ampc_slot
        return self.slots.get(id(tensor))

    def cone(self, slots: Collection[int], by_gradient: bool = False) -> tuple[list[int], set[int]]:
        """The positions of the calls that those slots depend on, and the slots that those calls meet."""
        needed, bases, positions = set(slots), {self.bases[slot] for slot in slots}, []
        for position in reversed(range(len(self.nodes))):
            node = self.nodes[position]
            written = (self.bases[node.operands[index]] for index in node.outline.written)
            if not needed.isdisjoint(node.results) or not bases.isdisjoint(written):
                positions.append(position)
                operands = [slot for slot in node.operands if not by_gradient or self.metas[slot].requires_grad]
                needed.update(operands)
                bases.update(self.bases[slot] for slot in operands)
        return positions[::-1], needed

    def short_cone(self, slots: Collection[int]) -> tuple[list[int], set[int]] | None:
        """None if it is too long to run twice."""
        if not isinstance(self.end, Node):
            return [], set(slots)
        key = tuple(slots)
        if key not in self.end.cones:
            cone = self.cone(slots)
            self.end.cones[key] = cone if len(cone[0]) <= _LONGEST_PEEK else None
        found: tuple[list[int], set[int]] | None = self.end.cones[key]
        return found

    def remembered(self, question: tuple[Hashable, ...], answer: Callable[[], _T]) -> _T:
        """For what follows from the recorded calls, and from which of their tensors have gradients."""
        assert isinstance(self.end, Node)
        known, key = self.end.cones, (*question, *(meta.requires_grad for meta in self.external_metas))
        if key not in known:
            known[key] = answer()
        found: _T = known[key]
        return found

    def is_light(self, slots: Collection[int]) -> bool:
        """Whether PyTorch may work those slots out on the side: cheaply, and as the compiled code would."""
        cone = self.short_cone(slots)
        if cone is None:
            return False
        nodes = [self.nodes[position] for position in cone[0]]
        draws = (slot for node in nodes if node.outline.is_random for slot in outputs_of_draw(node))
        if any(node.outline.sums_ranks for node in nodes) or any(self.metas[slot].requires_grad for slot in draws):
            return False
        met = (self.externals[slot] for slot in cone[1] if slot in self.externals)
        has_weight = any(isinstance(tensor, nn.Parameter) or tensor.requires_grad for tensor in met)
        return not (has_weight and any(node.outline.is_matrix for node in nodes))

    def is_constant(self, slot: int) -> bool:
        """Whether it follows from the recorded numbers alone."""
        cone = self.short_cone([slot])
        is_random = cone is not None and any(self.nodes[position].outline.is_random for position in cone[0])
        return cone is not None and not is_random and self.externals.keys().isdisjoint(cone[1])

    def run(
        self,
        positions: Iterable[int],
        values: Values,
        fill: dict[int, Placeholder] | None = None,
        *,
        tracks_gradients: bool = True,
        keeps_draws: bool = False,
    ) -> Values:
        """Runs those calls in PyTorch, and adds their results to `values`. The placeholders of `fill` become them."""
        outer = torch.is_grad_enabled()
        try:
            for position in positions:
                node = self.nodes[position]
                _torch_private.autograd.set_grad_enabled(tracks_gradients and node.site.tracks_gradients)
                if position in self.draws:
                    results = self._repeat_draw(node, self.draws[position], values)
                else:
                    operands = [values[slot] for slot in node.operands]
                    args, options = decode(node.tokens, operands, self.numbers[node.numbers])
                    results = results_of(
                        node, call_in_pytorch(self.customs.get(position, node.function), args, options)
                    )
                for slot, result, kind in results:
                    if kind == "fresh":
                        is_operand = any(result is values[operand] for operand in node.operands)
                        result = self.metas[slot].lay_out(result.clone() if is_operand else result)
                    if fill and slot in fill:
                        is_operand = any(result is values[operand] for operand in node.operands)
                        result = make_real(fill[slot], result[...] if is_operand else result)
                    values[slot] = result
                if keeps_draws and node.outline.is_random and position not in self.draws:
                    self.draws[position] = [values[slot].clone() for slot in outputs_of_draw(node)]
        finally:
            _torch_private.autograd.set_grad_enabled(outer)
        return values

    @staticmethod
    def _repeat_draw(node: Node, drawn: list[Tensor], values: Values) -> Iterable[tuple[int, Any, str]]:
        results = []
        for slot, tensor in zip(outputs_of_draw(node), drawn, strict=True):
            if slot in node.results:
                results.append((slot, tensor.clone(), "fresh"))
            else:
                values[slot].copy_(tensor)
        return results

    def inputs_to_spare(self, slots: Collection[int] | None = None) -> Values:
        """The externals among those slots, with copies of those that the tape writes."""
        with torch.enable_grad():
            inputs = self.inputs()
            for slot in self.written:
                if slots is None or slot in slots:
                    inputs[slot] = inputs[slot].clone()
        return inputs

    def evaluate(
        self, slots: Collection[int], fill: dict[int, Placeholder] | None = None, *, tracks_gradients: bool = False
    ) -> Values:
        """Works those slots out in PyTorch. It writes no external, and its draws hold for the rest of the tape too."""
        positions, met = self.short_cone(slots) or self.cone(slots)
        if self.heed_numpy(met) and fill:
            fill = {slot: x for slot, x in self.live().items() if slot in fill}
        tracks_gradients |= any(self.nodes[position].outline.differentiates for position in positions)
        values = self.inputs_to_spare(met) if self.written else self._inputs_among(met)
        with self.saving_what_numpy_writes(), self.differentiable_twice():
            return self.run(positions, values, fill, tracks_gradients=tracks_gradients, keeps_draws=True)

    def _inputs_among(self, slots: Collection[int]) -> Values:
        return {slot: self.input(slot, self.metas[slot].requires_grad) for slot in slots if slot in self.externals}

    def peek(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The values that the tensors have at this point."""
        if self.heed_numpy_in(tensors):
            tensors = list(map(held_value, tensors))
        slots = [self.slot_of(tensor) for tensor in tensors]
        values = self.evaluate([slot for slot in slots if slot is not None])
        return [tensor if slot is None else values[slot] for tensor, slot in zip(tensors, slots, strict=True)]

    def derive_views(self, values: Values, slots: Collection[int], fill: dict[int, Placeholder]) -> None:
        """Adds those views to `values`, which has their bases."""
        needed, chain = set(slots) - values.keys(), []
        for node in reversed(self.nodes) if needed else ():
            wanted = [source for slot, source in zip(node.results, node.outline.sources, strict=True) if slot in needed]
            if wanted:
                chain.append(node)
                needed.update({node.operands[source.operand] for source in wanted} - values.keys())
        for node in reversed(chain):
            operands = [values[slot] if slot in values else self.metas[slot].blank() for slot in node.operands]
            args, options = decode(node.tokens, operands, self.numbers[node.numbers])
            with torch.set_grad_enabled(node.site.tracks_gradients):
                for slot, view, _ in results_of(node, node.function(*args, **options)):
                    if slot in needed:
                        view = view[...] if any(view is operand for operand in operands) else view
                        values[slot] = make_real(fill[slot], view) if slot in fill else view

    def as_in_pytorch(self, slot: int, value: Tensor) -> Tensor:
        """A program's output with PyTorch's type and strides, and without the padding of a packed sequence."""
        if slot in self.packed:
            lengths = self.packed[slot]
            by_time = value.unflatten(0, (-1, len(lengths)))
            value = by_time[torch.arange(len(by_time), device="cpu")[:, None] < lengths]
        return self.metas[slot].lay_out(value)

    def settle(self, bases: Values) -> None:
        """Makes each live placeholder real, with no gradient, given the values of the bases."""
        live, values = self.live(), {slot: tensor.detach() for slot, tensor in self.inputs().items()}
        for slot, value in bases.items():
            value = self.as_in_pytorch(slot, value)
            values[slot] = make_real(live[slot], value) if slot in live else value
        self.derive_views(values, live, live)

    def abandon(self) -> None:
        """After an error, gives the placeholders that Python holds their values. It changes nothing else."""
        live = self.live()
        if not live:
            return
        device = next(iter(live.values())).device
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                self.evaluate(list(live), live)
        except Exception:  # PyTorch would have raised it sooner, and so never have made the rest.
            for slot, placeholder in self.live().items():
                meta = self.metas[slot]
                filler = torch.nan if meta.dtype.is_floating_point else 0
                make_real(placeholder, torch.full(meta.shape, filler, dtype=meta.dtype, device=meta.device))
