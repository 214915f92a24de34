"""The stored form of repairs: a dict from a matrix op's name to "widen" or "widen-result"."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ampc._errors import error_at_user_line

Repairs = Mapping[str, str]
_WIDEN, _WIDEN_RESULT = "widen", "widen-result"
_OP_NAME = re.compile(r"[\w.%]*#\d+", re.ASCII)


def as_options(repairs: Repairs) -> str:
    return "".join(f" {kind}={op}" for op, kind in sorted(repairs.items()))


def merged(several: Iterable[Repairs]) -> Repairs:
    """Where two differ on an op, the wider repair holds."""
    pairs = [pair for repairs in several for pair in repairs.items()]
    return dict(pairs) | {op: kind for op, kind in pairs if kind == _WIDEN}


def _items(saved: Any) -> Iterable[tuple[Any, Any]]:
    if not isinstance(saved, Mapping):
        raise error_at_user_line(f"cannot load this state: its repairs should be a dict, not {saved!r}")
    return saved.items()


def read_repairs(saved: Any) -> Repairs:
    for op, kind in _items(saved):
        if not isinstance(op, str) or not _OP_NAME.fullmatch(op) or kind not in (_WIDEN, _WIDEN_RESULT):
            raise error_at_user_line(f"cannot load this state: {op!r}: {kind!r} is not a repair")
    return dict(saved)


def join_regions(by_region: Mapping[str, Repairs]) -> Repairs:
    """Regions may have ops of one name, so each op is stored as REGION/OP."""
    return {f"{region}/{op}": kind for region, repairs in by_region.items() for op, kind in repairs.items()}


def read_region_repairs(saved: Any) -> dict[str, Repairs]:
    """The inverse of `join_regions`."""
    by_region: dict[str, dict[str, Any]] = {}
    for name, kind in _items(saved):
        region, _, op = str(name).rpartition("/")
        by_region.setdefault(region, {})[op] = kind
    return {region: read_repairs(repairs) for region, repairs in by_region.items()}
