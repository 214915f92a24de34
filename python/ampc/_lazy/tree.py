"""The calls that a function has made so far. Recordings that begin alike share their first nodes."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ampc._ir.graph import Site
from ampc._lazy.arguments import Tokens
from ampc._lazy.effects import Effect, Outline, Refusal
from ampc._lazy.functions import Function
from ampc._lazy.meta import Meta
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


class Match(NamedTuple):
    """What a call with just these operands and numbers does. One that does nothing, or is refused, has no node."""

    effect: Effect | Refusal
    node: "Node | None"
    numbers: list[Any]


@dataclass(eq=False)
class Fork:
    """A point of a recording, with the calls that have followed it."""

    edges: dict[Hashable, Edge] = field(default_factory=dict, kw_only=True)
    # The latest calls, by their keys.
    matches: dict[Hashable, Match] = field(default_factory=dict, kw_only=True)
    branches: int = field(default=0, kw_only=True)
    _lengths: defaultdict[Function, set[int]] = field(default_factory=lambda: defaultdict(set), kw_only=True)

    def add_edge(self, key: Hashable, function: Function, operand_count: int) -> Edge | None:
        """None for a function of ever more tensors, as in the `stack` of a growing list, which never repeats."""
        lengths = self._lengths[function]
        if operand_count not in lengths and len(lengths) >= _MOST_LENGTHS:
            return None
        lengths.add(operand_count)
        return self.edges.setdefault(key, Edge())


@dataclass(eq=False)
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
    # Its latest result with that result's meta, unless Python has kept it. Making a new one would triple a call's cost.
    spare: tuple[Placeholder, Meta] | None = None

    def __post_init__(self) -> None:
        outline = self.outline
        self.needs_care = bool(outline.written) or outline.is_random
        self.has_one_result = outline.container is None and self.results[0] is not None and not outline.written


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
