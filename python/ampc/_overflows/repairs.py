"""The stored form of repairs, such as {"head#0": "widen", "up#0": "widen-result", "branch#1:20": "scale"}."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ampc._errors import error_at_user_line

Repairs = Mapping[str, str]
# Each includes those before it.
_WIDENINGS = "row-scales", "no-fp8", "widen-result", "widen"
_SCALE = "scale"
_OP_NAME = r"[\w.%]*#\d+"
_SUBJECTS = dict.fromkeys(_WIDENINGS, _OP_NAME) | {_SCALE: rf"{_OP_NAME}:(1[01]\d|120|\d\d?)"}


def as_options(repairs: Repairs) -> str:
    return "".join(f" {kind}={op}" for op, kind in sorted(repairs.items()))


def scaled_ops(repairs: Repairs) -> set[str]:
    """Those whose own scale is above one."""
    return {x.partition(":")[0] for x, kind in repairs.items() if kind == _SCALE and not x.endswith(":0")}


def merged(several: Iterable[Repairs]) -> Repairs:
    """Where two differ on an op, the wider repair holds, and the smaller scale."""
    pairs = [pair for repairs in several for pair in repairs.items()]
    scales = sorted((subject.split(":") for subject, kind in pairs if kind == _SCALE), key=lambda x: -int(x[1]))
    widenings = {op: kind for widening in _WIDENINGS for op, kind in pairs if kind == widening}
    return widenings | {f"{op}:{exponent}": _SCALE for op, exponent in dict(scales).items()}


def updated(repairs: Repairs, later: Repairs) -> Repairs:
    """As `merged`, but a later scale replaces an earlier one."""
    rescaled = {subject.partition(":")[0] for subject, kind in later.items() if kind == _SCALE}
    kept = {x: kind for x, kind in repairs.items() if kind != _SCALE or x.partition(":")[0] not in rescaled}
    return merged([kept, later])


def _items(saved: Any) -> Iterable[tuple[Any, Any]]:
    if not isinstance(saved, Mapping):
        raise error_at_user_line(f"cannot load this state: its repairs should be a dict, not {saved!r}")
    return saved.items()


def read_repairs(saved: Any) -> Repairs:
    for op, kind in _items(saved):
        is_known = isinstance(op, str) and isinstance(kind, str) and kind in _SUBJECTS
        if not is_known or not re.fullmatch(_SUBJECTS[kind], op, re.ASCII):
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
