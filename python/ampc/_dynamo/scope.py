"""What holds while a model that was compiled with this back end runs, and for no other back end's model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ampc import _torch_private
from ampc._dynamo import recurrent, report
from ampc._dynamo.options import Options
from ampc._switches import WITHOUT_FAST_ATTENTION


@contextlib.contextmanager
def running(options: Mapping[str, Any] | None) -> Iterator[None]:
    breaks = _torch_private.graph_breaks()
    known = len(breaks)
    with WITHOUT_FAST_ATTENTION, recurrent.redirected(Options.parse(options)):
        yield
    for cause in breaks[known:]:
        report.graph_break(cause)
