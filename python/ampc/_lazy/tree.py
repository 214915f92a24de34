"""The calls that a function has made so far. Recordings that begin alike share their first nodes."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ampc._ir.graph import Site
from ampc._lazy.arguments import Tokens
from ampc._lazy.effects import Effect, Outline, Refusal
from ampc._lazy.functions import Function
from ampc._lazy.placeholder import Placeholder

if TYPE_CHECKING:
    from ampc._lazy.scripts import Scripts

_MOST_NODES, _MOST_LENGTHS = 200_000, 16
# So many calls may take a new path at once, and then one in every so many.
_BURST, _CALLS_PER_PATH = 12, 100


@dataclass(eq=False)
class Edge:
    """A call with all its arguments but the numbers, and the tensors' sizes and values."""

    # By the operands' metas and the numbers. A call that does nothing leads to no node.
    outcomes: dict[Hashable, tuple[Effect | Refusal, "Node | None"]] = field(default_factory=dict)
    nodes: dict[Outline, "Node"] = field(default_factory=dict)
    # Set once one of its numbers has changed too often.
    refusal: Refusal | None = None

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = refusal
        for node in self.nodes.values():
            node.needs_care = True


class Match(NamedTuple):
    """What a call with just these operands and numbers does. One that does nothing, or is refused, has no node."""

    effect: Effect | Refusal
    node: "Node | None"
    numbers: list[Any]


@dataclass(eq=False, slots=True)
class Fork:
    """A point of a recording, with the calls that have followed it."""

    edges: dict[Hashable, Edge] = field(default_factory=dict, kw_only=True)
    # The recent calls by their keys, and the latest, which is quicker to compare.
    matches: dict[Hashable, Match] = field(default_factory=dict, kw_only=True)
    latest_key: list[Any] | None = field(default=None, kw_only=True)
    latest_match: Match = field(default=Match(Refusal(""), None, []), kw_only=True)
    branches: int = field(default=0, kw_only=True)
    _lengths: defaultdict[Function, set[int]] = field(default_factory=lambda: defaultdict(set), kw_only=True)

    def add_edge(self, key: Hashable, function: Function, operand_count: int) -> Edge | None:
        """None for a function of ever more tensors, as in the `stack` of a growing list, which never repeats."""
        lengths = self._lengths[function]
        if operand_count not in lengths and len(lengths) >= _MOST_LENGTHS:
            return None
        lengths.add(operand_count)
        return self.edges.setdefault(key, Edge())


@dataclass(eq=False, slots=True)
class Node(Fork):
    """One recorded call. Tensors are slots, which are numbered in the order in which a recording meets them."""

    edge: Edge
    function: Function
    tokens: Tokens
    operands: tuple[int, ...]
    # The slot of each result that is new.
    results: tuple[int | None, ...]
    # Its part of the recording's numbers.
    numbers: slice
    outline: Outline
    site: Site
    # Of the recordings that end here.
    scripts: "Scripts | None" = None
    cones: dict[Hashable, Any] = field(default_factory=dict)
    # The latest test of a constant after this call: all that it depends on, and its outcome.
    truth: tuple[object, bool | None] | None = None
    # Its latest results and the effect that they follow, unless Python has kept one. New ones would double its cost.
    spares: tuple[Placeholder, ...] = ()
    spare_effect: Effect | None = None
    # Whether recording it may depend on more than its operands.
    needs_care: bool = field(init=False)
    # For each result, if all are new, the operand's slot that it is a view of, or else its own.
    sources: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        outline = self.outline
        self.needs_care = bool(outline.written or outline.is_random or self.edge.refusal)
        pairs = zip(self.results, outline.sources, strict=True)
        slots = [slot if kind == "fresh" else self.operands[at] for slot, (kind, at) in pairs if slot is not None]
        self.sources = tuple(slots) if len(slots) == len(self.results) and not outline.written else ()


class Tree:
    """It stays bounded: once too many calls have taken new paths, recordings end wherever paths part."""

    def __init__(self) -> None:
        self.root, self.size = Fork(), 0
        self.cuts_at_forks = False
        self.has_new_path = False
        # Whether the function has ever given PyTorch's generator another seed.
        self.sets_seed = False
        self._allowance = float(_BURST)

    def begin_call(self) -> None:
        self._allowance = min(self._allowance - self.has_new_path + 1 / _CALLS_PER_PATH, _BURST)
        self.has_new_path = False
        self.cuts_at_forks |= self._allowance < 1
        if self.size > _MOST_NODES:
            self.root, self.size = Fork(), 0
