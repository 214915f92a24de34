"""Runs a step along each side of its branches, and merges the results with selects.

RAdam branches once for each parameter, which makes 2 ** n paths. But a branch on one parameter's values commonly
decides only that parameter's update. So all parameters walk their own paths at once. Two more runs, in which they
take different sides, test that none depends on another's. If one does, every combination is run.
"""

from collections.abc import Callable, Iterable, Mapping

from ampc._update.graph import SHARED, RuleGraph
from ampc._update.refusal import Untraceable

MOST_RUNS = 32
# The conditions that a run has met, in order, each with the side taken.
Path = tuple[tuple[str, bool], ...]
# The names and types of a parameter's new values.
Results = tuple[tuple[str, str], ...]
# Takes the given sides, and otherwise the false one. Gives the results by parameter.
Run = Callable[[Mapping[str, bool]], tuple[Path, dict[str, Results]]]


class _EntangledError(Exception):
    """A parameter has met the same conditions as in another run, and has gone on differently."""


class _Tree:
    """One parameter's paths."""

    def __init__(self) -> None:
        # What follows each beginning of a path: a condition, or the results.
        self._next: dict[Path, str | Results] = {}

    def add(self, path: Path, results: Results) -> None:
        steps: list[str | Results] = [*(condition for condition, _ in path), results]
        for length, following in enumerate(steps):
            if self._next.setdefault(path[:length], following) != following:
                raise _EntangledError

    def untried(self) -> list[Path]:
        forks = ((path, condition) for path, condition in self._next.items() if isinstance(condition, str))
        sides = ((*path, (condition, side)) for path, condition in forks for side in (False, True))
        return [path for path in sides if path not in self._next]

    def complete(self) -> list[Path]:
        return [path for path, following in self._next.items() if not isinstance(following, str)]

    def merged(self, graph: RuleGraph, path: Path = ()) -> Results:
        condition = self._next[path]
        if not isinstance(condition, str):
            return condition
        sides = (self.merged(graph, (*path, (condition, side))) for side in (True, False))
        return tuple((graph.merge(condition, a, b, kind), kind) for (a, kind), (b, _) in zip(*sides, strict=True))


def _agrees(path: Path, sides: Mapping[str, bool]) -> bool:
    return all(sides.get(condition, side) == side for condition, side in path)


def _combine(offers: Iterable[list[Path]]) -> dict[str, bool]:
    """From each list, the first path that agrees with those taken so far."""
    sides: dict[str, bool] = {}
    for paths in offers:
        sides.update(next((path for path in paths if _agrees(path, sides)), ()))
    return sides


def _explore(graph: RuleGraph, run: Run, owner_of: Callable[[str], str | None]) -> dict[str, Results]:
    trees: dict[str, _Tree] = {}
    owners: set[str | None] = set()

    def walk(sides: Mapping[str, bool]) -> None:
        path, results = run(sides)
        owned = [(owner_of(step[0]), step) for step in path]
        owners.update(owner for owner, _ in owned)
        for name, own in results.items():
            relevant = tuple(step for owner, step in owned if owner in (name, SHARED, None))
            trees.setdefault(name, _Tree()).add(relevant, own)

    sides: dict[str, bool] = {}
    for _ in range(MOST_RUNS):
        walk(sides)
        if not (sides := _combine(tree.untried() for tree in trees.values())):
            break
    else:
        raise Untraceable(f"takes more than {MOST_RUNS} paths, depending on values that change")
    if len(trees) > 1 and owners - {SHARED, None}:
        last = next(iter(trees.values())).complete()[-1]
        shared = {condition: side for condition, side in last if owner_of(condition) in (SHARED, None)}
        paths = [[path for path in tree.complete() if _agrees(path, shared)] for tree in trees.values()]
        for shift in (0, 1):
            walk(_combine([own[(index + shift) % len(own)]] for index, own in enumerate(paths) if own))
    return {name: tree.merged(graph) for name, tree in trees.items()}


def explore(graph: RuleGraph, run: Run) -> dict[str, Results]:
    try:
        return _explore(graph, run, graph.owner_of)
    except _EntangledError:
        try:
            return _explore(graph, run, lambda _: SHARED)
        except _EntangledError:
            raise Untraceable("does not do the same each time it runs") from None
