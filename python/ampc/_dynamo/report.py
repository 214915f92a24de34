"""Tells the user what is left to PyTorch, once for each op and line."""

import re
import warnings
from typing import Any

from ampc._dynamo.nodes import Place, users_places
from ampc._errors import FallbackWarning, is_users, user_line

_reported: set[tuple[str, Place]] = set()
_LEADING_PLACE = re.compile(r"^.+?:\d+: ")
_TRAILING_ORIGIN = re.compile(r" \(reached from .*\)$")
_COMPILED_APART = ("torch/nn/modules/rnn.py", "ampc/_dynamo/recurrent.py")
# DistributedDataParallel's own breaks leave none of the model to PyTorch.
_WRAPPER = re.compile(r"DDPOptimizer|DistributedDataParallel|torch/nn/parallel/distributed\.py")
# Dynamo explains a graph break in a title and several paragraphs. These name the op.
_BROKEN_OP = re.compile(r"`((?:aten|Tensor)\.\w+)|(\w+)\.default|context: .*?qualname: ([\w.<>]+)")


def forget() -> None:
    _reported.clear()


def _warn(subject: str, text: str, places: list[Place]) -> None:
    *outer, (file, line) = places or [user_line()]
    if (subject, (file, line)) not in _reported:
        _reported.add((subject, (file, line)))
        origin = "".join(f" (reached from {place[0]}:{place[1]})" for place in outer)
        warnings.warn_explicit(f"{file}:{line}: {text}{origin}", FallbackWarning, file, line)


def fallback(subject: str, reason: str, places: list[Place]) -> None:
    reason = _TRAILING_ORIGIN.sub("", _LEADING_PLACE.sub("", reason.strip().partition("\n")[0]))
    _warn(subject, f"{subject} runs in PyTorch: {reason}", places)


def left_to_python(subject: str, reason: str, places: list[Place]) -> None:
    _warn(subject, f"{subject} runs in Python, since {reason}. What it calls is still compiled", places)


def graph_break(cause: Any) -> None:
    """`cause` is one of Dynamo's `graph_break_reasons`. Such an op is in no graph, so no back end sees it."""
    if any(frame.filename.endswith(_COMPILED_APART) for frame in cause.user_stack):
        return
    text = str(cause.reason).strip()
    files = [frame.filename for frame in cause.user_stack]
    if _WRAPPER.search(" ".join([text, *files])) and not any(map(is_users, files)):
        return
    title = text.partition("\n")[0]
    op = _BROKEN_OP.search(text)
    subject = op[op.lastindex or 0] if op else "this line"
    stack = [(frame.filename, frame.lineno) for frame in cause.user_stack]
    _warn("graph break", f"{subject} runs in PyTorch, between two graphs: {title}", users_places(stack))
