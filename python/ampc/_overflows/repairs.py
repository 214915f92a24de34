"""The matrix ops that have been widened because they failed in 16 bits."""

import re
from collections.abc import Mapping
from typing import Any

from ampc._errors import error_at_user_line

# The pipeline's options, which are also the stored form.
WIDEN, WIDEN_RESULT = "widen", "widen-result"
_NAME = re.compile(r"[\w.%]*#\d+", re.ASCII)


class Repairs:
    def __init__(self) -> None:
        self._by_op: dict[str, str] = {}

    def add(self, op: str, repair: str) -> bool:
        """Returns whether the op is now wider than it was."""
        if self._by_op.get(op) in (repair, WIDEN):
            return False
        self._by_op[op] = repair
        return True

    def options(self) -> str:
        return "".join(f" {repair}={op}" for op, repair in sorted(self._by_op.items()))

    def save(self) -> dict[str, str]:
        return dict(self._by_op)

    @staticmethod
    def load(saved: Any) -> "Repairs":
        if not isinstance(saved, Mapping):
            raise error_at_user_line(f"cannot load this state: its repairs should be a dict, not {saved!r}")
        repairs = Repairs()
        for op, repair in saved.items():
            if not isinstance(op, str) or not _NAME.fullmatch(op) or repair not in (WIDEN, WIDEN_RESULT):
                raise error_at_user_line(f"cannot load this state: {op!r}: {repair!r} is not a repair")
            repairs.add(op, repair)
        return repairs
