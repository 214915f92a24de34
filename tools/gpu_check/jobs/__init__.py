"""The programs that the stages run. Each takes a result file, a device and a workload size."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Job(NamedTuple):
    result: Path
    device: str
    size: str
    arguments: list[str]

    @staticmethod
    def from_command_line() -> "Job":
        result, device, size, *arguments = sys.argv[1:]
        return Job(Path(result), device, size, arguments)


def save(path: Path, data: Any) -> None:
    """Replaces the file in one go, since its writer may be killed at any moment."""
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def load(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
