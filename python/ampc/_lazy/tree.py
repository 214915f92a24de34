"""The calls that a function has made so far. Recordings that begin alike share their first nodes."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ampc._capture.ir.graph import Site
from ampc._lazy import preparation
from ampc._lazy.arguments import Tokens
from ampc._lazy.autograd_mode import AutogradMode
from ampc._lazy.effects import Effect, Outline, Refusal
from ampc._lazy.functions import DATA, Function
from ampc._lazy.loops import Loops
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
    # Whether the recording so far has met a weight.
    has_weight: bool = field(default=False, kw_only=True)
    # Of the recording so far: the slots that `.data` has given, with their views, and the position and the target of
    # each write to one of those. Autograd sees no such write.
    data_aliases: frozenset[int] = field(default=frozenset(), kw_only=True)
    data_writes: tuple[tuple[int, int], ...] = field(default=(), kw_only=True)
    _lengths: defaultdict[Function, set[int]] = field(default_factory=lambda: defaultdict(set), kw_only=True)

    def add_edge(self, key: Hashable, function: Function, operand_count: int, follows_loop: bool) -> Edge | None:
        """None for a function of ever more tensors, as in the `stack` of a growing list, which never repeats."""
        lengths = self._lengths[function]
        if operand_count not in lengths and len(lengths) >= (1 if follows_loop else _MOST_LENGTHS):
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
    # For a matrix op, what it has in common with itself in another iteration of a loop.
    product: Hashable | None = None
    # Of the recordings that end here.
    scripts: "Scripts | None" = None
    cones: dict[Hashable, Any] = field(default_factory=dict)
    # The latest test of a constant after this call: all that it depends on, and its outcome.
    truth: tuple[object, bool] | None = None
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

    def follow(self, before: Fork, position: int) -> None:
        aliases, operands = before.data_aliases, self.operands
        pairs = zip(self.results, self.outline.sources, strict=True)
        views = [(slot, operands[at]) for slot, (kind, at) in pairs if slot is not None and kind == "view"]
        new = [slot for slot, source in views if self.function == DATA or source in aliases]
        writes = tuple((position, operands[index]) for index in self.outline.written if operands[index] in aliases)
        self.data_aliases, self.data_writes = aliases.union(new) if new else aliases, before.data_writes + writes


class Tree:
    """It stays bounded: once too many calls have taken new paths, recordings end wherever paths part."""

    def __init__(self, loops: Loops | None = None) -> None:
        """With no `loops` it serves one call, all of which must be one program."""
        self.root, self.size, self.loops, self._adapts = Fork(), 0, loops or Loops(), loops is not None
        self.cuts_at_forks = False
        self.has_new_path = False
        # Whether the function has ever given PyTorch's generator another seed.
        self.sets_seed = False
        # Whether PyTorch runs the calls that no weight reaches.
        self.prepares_in_pytorch, self._changes_of_preparation = False, 0
        self._allowance = float(_BURST)
        self.autograd = AutogradMode()
        # The code of the custom Functions that have been watched and recorded.
        self.watched: set[object] = set()

    def begin_call(self) -> None:
        self._allowance = min(self._allowance - self.has_new_path + 1 / _CALLS_PER_PATH, _BURST)
        self.has_new_path = False
        self.cuts_at_forks |= self._allowance < 1
        if self.size > _MOST_NODES:
            self.root, self.size = Fork(), 0

    def _roll(self, product: Hashable) -> None:
        self.loops.rolled.add(product)
        self.root, self.size = Fork(), 0

    def begins_iteration(self, product: Hashable, earlier: int) -> bool:
        """Whether a tape that holds the product so many times must end before the next."""
        if product not in self.loops.rolled and self.loops.is_too_long(product, earlier + 1):
            self._roll(product)
        return earlier > 0 and product in self.loops.rolled

    def note_preparation(self, length: int, has_changed: bool) -> None:
        """Of a recording of that many calls, which has met no weight yet."""
        self._changes_of_preparation += has_changed
        is_too_much = length > preparation.LONGEST or self._changes_of_preparation > preparation.MOST_CHANGES
        self.prepares_in_pytorch |= is_too_much and self._adapts

    def note_new_path(self, products: Mapping[Hashable, int]) -> None:
        self.has_new_path = True
        shortened = self.loops.first_shortened(products)
        if shortened is not None and shortened not in self.loops.rolled:
            self._roll(shortened)
