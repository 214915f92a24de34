"""What `Step.profile` returns."""

import dataclasses
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from ampc._explain.tables import Table
from ampc._explain.text import as_text
from ampc._explain.words import size, without_folders
from ampc._native.runtime import Timing, users_line


def _row(label: tuple[str, ...], commands: Sequence[Timing], total: float) -> tuple[str, ...]:
    seconds = sum(command.seconds for command in commands)
    moved, flops = sum(command.bytes for command in commands), sum(command.flops for command in commands)
    return (
        *label,
        str(len(commands)),
        f"{1e3 * seconds:.3f}",
        f"{seconds / total:.1%}" if total else "",
        size(moved),
        f"{moved / seconds / 1e9:.1f}" if seconds else "",
        f"{flops / 1e9:.3g}" if flops else "",
        f"{flops / seconds / 1e9:.1f}" if flops and seconds else "",
    )


class Profile:
    """Where a step's time goes. It prints as a table by source line, the slowest first.

    Attributes:
        commands: In the order in which they run, each with its `kind`, `name`, `source`, `seconds`, `bytes` and
            `flops`. The bytes are the least that it reads and writes, and the FLOPs are those of matrix work.
        seconds: Their total.
    """

    def __init__(self, runs: Sequence[Sequence[Timing]]) -> None:
        self.commands = [
            dataclasses.replace(
                same[0],
                seconds=statistics.median(timing.seconds for timing in same),
                source=users_line(same[0].source),
            )
            for same in zip(*runs, strict=True)
        ]
        self.seconds = sum(command.seconds for command in self.commands)

    def __repr__(self) -> str:
        places: dict[tuple[str, str], list[Timing]] = defaultdict(list)
        kinds: Counter[str] = Counter()
        for command in self.commands:
            places[command.source, command.kind].append(command)
            kinds[command.kind] += round(1e9 * command.seconds)
        slowest = sorted(places.items(), key=lambda place: -sum(command.seconds for command in place[1]))
        rows = [
            _row((without_folders(source) or "(the update)", kind), commands, self.seconds)
            for (source, kind), commands in slowest
        ]
        shares = ", ".join(f"{kind} {nanoseconds / 1e6:.3g}" for kind, nanoseconds in kinds.most_common())
        note = f"{1e3 * self.seconds:.4g} ms: {shares}. A line has both passes, and a kernel stands under its first op."
        headings = "source", "kind", "commands", "ms", "share", "moves", "GB/s", "GFLOP", "GFLOP/s"
        return as_text(Table("Profile", note, headings, rows, numeric=tuple(range(2, len(headings)))))
