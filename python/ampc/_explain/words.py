"""Short forms of sizes, shares, places and lists of modules."""

import re
from collections.abc import Iterable

_FOLDER = re.compile(r"(?<![^\s(])/(?:[^/:\n]+/)+(?=[^/:\n]+:\d)")
_NUMBER = re.compile(r"([0-9]+)")
_LONGEST_SET = 12


def size(count: float) -> str:
    unit = next((power for power in (3, 2, 1) if count >= 1024**power), 0)
    return f"{count / 1024**unit:.{min(unit, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def percent(share: float) -> str:
    """A percentage that shows 0% only for exactly none, and 100% only for exactly all."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def without_folders(text: str) -> str:
    return _FOLDER.sub("", text)


def family(module: str) -> tuple[str, ...]:
    """What the paths of repeated layers have in common: all but their numbers."""
    return tuple(_NUMBER.split(module)[::2])


def _number_set(spellings: set[str]) -> str:
    if len(spellings) == 1:
        return spellings.pop()
    runs: list[list[str]] = []
    for spelling in sorted(spellings, key=int):
        if runs and int(spelling) == int(runs[-1][-1]) + 1:
            runs[-1].append(spelling)
        else:
            runs.append([spelling])
    text = ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"{{{text}}}" if len(text) <= _LONGEST_SET else "*"


def folded(modules: Iterable[str]) -> str:
    """For paths of one family: "h.0.fc", "h.1.fc", "h.2.fc" and "h.5.fc" give "h.{0-2,5}.fc"."""
    columns = zip(*map(_NUMBER.split, modules), strict=True)
    return "".join(_number_set(set(parts)) if index % 2 else parts[0] for index, parts in enumerate(columns))
