"""The format of ampc's own entry in `amp.state_dict()`: each region's repairs, and where its probes stand."""

from collections.abc import Iterable, Mapping
from typing import Any

from ampc._errors import Error, error_at_user_line
from ampc._overflows.probes import read_probed
from ampc._overflows.repairs import join_regions, merged, read_region_repairs, read_repairs
from ampc._region.watch import Progress

_VERSION = 3


def save(regions: Mapping[str, Progress]) -> dict[str, Any]:
    return {
        "version": _VERSION,
        "repairs": join_regions({key: region.repairs for key, region in regions.items()}),
        "probes": {
            key: {"calls": dict(region.calls), "probed": sorted(region.probed)} for key, region in regions.items()
        },
    }


def _damage() -> Error:
    return error_at_user_line("cannot load this state: its repairs are damaged, or are a newer ampc's")


def _read_probes(saved: Any) -> Progress:
    calls = saved.get("calls") if isinstance(saved, Mapping) else None
    if not isinstance(calls, Mapping) or any((type(part), type(count)) != (str, int) for part, count in calls.items()):
        raise _damage()
    return Progress({}, frozenset(read_probed(saved.get("probed"))), dict(calls))


def load(saved: Any, model_keys: Iterable[str]) -> dict[str, Progress]:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if version == _VERSION and isinstance(probes := saved.get("probes", {}), Mapping):
        regions = {key: _read_probes(each) for key, each in probes.items()}
        repaired = read_region_repairs(saved.get("repairs")).items()
        return regions | {key: Progress(repairs).merged(regions.get(key, Progress())) for key, repairs in repaired}
    if version not in (1, 2) or not isinstance(saved.get("regions"), Mapping):
        raise _damage()
    # Versions 1 and 2 have a dict of repairs for each region.
    by_region = {key: read_repairs(repairs) for key, repairs in saved["regions"].items()}
    if version == 1:
        # Its keys are those of Dynamo's graphs, and do not tell to which model each belongs.
        by_region |= dict.fromkeys(model_keys, merged(by_region.values()))
    return {key: Progress(repairs) for key, repairs in by_region.items()}
