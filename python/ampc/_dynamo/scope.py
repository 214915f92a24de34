"""The patches to PyTorch that are active only while a model that this back end compiled is running."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ampc import _torch_private
from ampc._dynamo import loops, modules, recurrent, report
from ampc._dynamo.options import Options, current_options
from ampc._switches import WITHOUT_FAST_ATTENTION, CountedSwitch


@contextlib.contextmanager
def _patching() -> Iterator[None]:
    with recurrent.redirecting(), modules.intercepting(), loops.skipping():
        yield


_PATCHED = CountedSwitch(_patching)


@contextlib.contextmanager
def running(options: Mapping[str, Any] | None) -> Iterator[None]:
    breaks = _torch_private.dynamo.graph_breaks()
    known = len(breaks)
    token = current_options.set(Options.parse(options))
    try:
        with WITHOUT_FAST_ATTENTION, _torch_private.dynamo.lenient_dynamo(), _PATCHED:
            yield
    finally:
        current_options.reset(token)
    for cause in breaks[known:]:
        report.graph_break(cause)
