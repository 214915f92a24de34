"""A pytest plug-in with which several processes share one device's tests, and outlive one another's crashes.

A process claims test N by creating N.trace in a common folder, and leaves the outcome in N.json.
"""

import faulthandler
from collections.abc import Generator
from pathlib import Path

import pytest
import torch

from gpu_check.jobs import save

_reports: list[pytest.TestReport] = []
_collection_errors: dict[str, str] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--share-folder", type=Path)
    parser.addoption("--share-device")
    parser.addoption("--share-seconds", type=float, help="after which a test counts as hung")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _collection_errors[report.nodeid] = report.longreprtext


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    yield
    device = config.getoption("share_device")
    given = ((item, item.callspec.params) for item in items if hasattr(item, "callspec"))
    # With `on_both`, two ranks share the card.
    chosen = [item for item, parameters in given if device in (parameters.get("device"), parameters.get("on_both"))]
    # Whole models take longest and say most, so they must not be the ones that time runs out on.
    items[:] = sorted(chosen, key=lambda item: "gpt" not in item.nodeid)


def _run(item: pytest.Item) -> dict[str, str]:
    _reports.clear()
    item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    for outcome in ("failed", "skipped"):
        if texts := [report.longreprtext for report in _reports if report.outcome == outcome]:
            return {"outcome": outcome, "message": "\n".join(texts)}
    return {"outcome": "passed", "message": ""}


def _card_is_usable() -> bool:
    """After an illegal access every call in the process fails, which would fail tests that are not to blame."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def pytest_runtestloop(session: pytest.Session) -> bool:
    folder = session.config.getoption("share_folder")
    save(folder / "list.json", {"tests": [item.nodeid for item in session.items], "errors": _collection_errors})
    for index, item in enumerate(session.items):
        try:
            trace = (folder / f"{index}.trace").open("x")
        except FileExistsError:
            continue
        with trace:
            faulthandler.enable(trace)
            faulthandler.dump_traceback_later(session.config.getoption("share_seconds"), file=trace, exit=True)
            result = _run(item)
            usable = _card_is_usable()
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
        if not usable:
            result = {"outcome": "failed", "message": f"{result['message']}\nIt left the CUDA context unusable."}
        save(folder / f"{index}.json", result)
        if not usable:
            break
    return True
