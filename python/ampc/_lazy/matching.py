"""Finds the node of the tree that a call leads to, or adds one."""

from dataclasses import replace
from typing import Any

import torch

from ampc._capture.sites import is_autocast_narrow
from ampc._lazy.arguments import Tokens, encode
from ampc._lazy.catalog import Catalog
from ampc._lazy.effects import Effect, Refusal, effect_of
from ampc._lazy.functions import ARITHMETIC, Function
from ampc._lazy.loops import NEXT_ITERATION
from ampc._lazy.preparation import is_weight
from ampc._lazy.tape import Tape
from ampc._lazy.tree import Edge, Match, Node, Tree

_MOST_OUTCOMES = 256
# As `frames[:, t]`, whose number would take a program for each iteration.
_PART_OF_AN_INPUT = Refusal("a loop takes a part of a tensor")


def _refusal_of_options(options: dict[str, Any], catalog: Catalog) -> Refusal | None:
    if catalog.keeps_sparse and (options.get("sparse") or options.get("sparse_grad")):
        return Refusal("the optimizer takes sparse gradients")
    if options.get("requires_grad") or options.get("pin_memory"):
        return Refusal("a new leaf of autograd's graph, or pinned memory")
    return None


class Matcher:
    """Serves the calls that `Fork.matches` has not seen, since their sizes or their numbers are new."""

    def __init__(self, tree: Tree, catalog: Catalog, tape: Tape) -> None:
        self._tree, self._catalog, self._tape = tree, catalog, tape

    def __call__(
        self,
        function: Function,
        args: Any,
        options: dict[str, Any],
        effect: Effect | None,
        first_new: int,
        checkpoint: int,
    ) -> Match:
        """The call's externals are bound already, and `first_new` is their first slot."""
        parts: list[Any] = []
        tensors: list[Any] = []
        numbers: list[Any] = []
        encode((args, options), parts, tensors, numbers)
        tape, catalog, tokens, tracks_gradients = self._tape, self._catalog, tuple(parts), torch.is_grad_enabled()
        slots = [slot for slot in map(tape.slot_of, tensors) if slot is not None]
        names = [catalog.names.get(id(tape.externals[slot])) for slot in range(first_new, len(tape.metas))]
        modes = tracks_gradients, is_autocast_narrow(catalog.device.type), checkpoint
        key = function, *modes, *tokens, *slots, *names
        edge = tape.end.edges.get(key) or tape.end.add_edge(key, function, len(slots), self._tree.loops.has_rolled)
        if edge is None:
            return Match(Refusal("a list of tensors keeps changing its length"), None, numbers)
        metas = [tape.metas[slot] for slot in slots]
        case = (*metas,) if function in ARITHMETIC else (*metas, *numbers, *(effect.metas if effect else ()))
        if case not in edge.outcomes:
            found = (
                effect
                or _refusal_of_options(options, catalog)
                or effect_of(function, tokens, metas, slots, numbers, tracks_gradients, catalog.device)
            )
            if len(edge.outcomes) > _MOST_OUTCOMES:
                edge.outcomes.clear()
            edge.outcomes[case] = self._outcome(edge, found, function, tokens, slots, len(numbers), checkpoint)
        return Match(*edge.outcomes[case], numbers)

    def _only_views_an_input(self, effect: Effect, slots: list[int]) -> bool:
        tensor = self._tape.externals.get(slots[0]) if len(slots) == 1 and slots[0] not in self._tape.written else None
        is_input = tensor is not None and id(tensor) not in self._catalog.names
        return is_input and all(source.kind == "view" for source in effect.outline.sources)

    def _outcome(
        self,
        edge: Edge,
        effect: Effect | Refusal,
        function: Function,
        tokens: Tokens,
        slots: list[int],
        count: int,
        checkpoint: int,
    ) -> tuple[Effect | Refusal, Node | None]:
        if isinstance(effect, Refusal) or effect.outline.is_idle:
            return effect, None
        if count and self._tree.loops.has_rolled and self._only_views_an_input(effect, slots):
            return _PART_OF_AN_INPUT, None
        if effect.outline not in edge.nodes:
            tape, tree = self._tape, self._tree
            free = iter(range(len(tape.metas), len(tape.metas) + len(effect.metas)))
            results = tuple(next(free) if s.kind in ("fresh", "view") else None for s in effect.outline.sources)
            numbers = slice(len(tape.numbers), len(tape.numbers) + count)
            site = replace(self._catalog.sites.current(), checkpoint=checkpoint)
            node = Node(edge, function, tokens, tuple(slots), results, numbers, effect.outline, site)
            if effect.outline.is_matrix:
                weights = (self._catalog.names.get(id(tape.externals.get(slot))) for slot in slots)
                node.product = replace(site, checkpoint=0), function, *filter(None, weights)
                if tree.begins_iteration(node.product, tape.count_products()[node.product]):
                    return NEXT_ITERATION, None
            node.follow(tape.end, len(tape.nodes))
            met = (tape.externals[slot] for slot in slots if slot in tape.externals)
            node.has_weight = tape.end.has_weight or any(is_weight(tensor, self._catalog) for tensor in met)
            if not node.has_weight and tape.nodes:
                tree.note_preparation(len(tape.nodes), has_changed=tape.end.branches > 0)
            edge.nodes[effect.outline] = node
            tape.end.branches += 1
            tree.size += 1
        return effect, edge.nodes[effect.outline]
