"""Moves an `assert` on a tensor into the compiled code, so that Python need not wait for the value."""

import dis
import functools
import itertools
from types import CodeType, FrameType

from torch import Tensor

from ampc import _torch_private
from ampc._errors import ASSERTION_MESSAGE, FailedAssertionError, frames, is_users
from ampc._lazy.effects import TRACED_FORMS

_PASSED_OVER = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN", "NOP")
_FAILED_CHECKS = ("AssertionError", "ValueError")


def require(condition: Tensor, expected: bool) -> None:
    if bool(condition) != expected:
        raise FailedAssertionError(ASSERTION_MESSAGE)


def _traced_require(condition: Tensor, expected: bool) -> None:
    holds = condition.reshape(()).bool()
    _torch_private.autograd.assert_async(holds if expected else ~holds, ASSERTION_MESSAGE)


TRACED_FORMS[require] = _traced_require


def _raises_assertion(instruction: dis.Instruction) -> bool:
    is_constant = instruction.opname == "LOAD_COMMON_CONSTANT" and "AssertionError" in instruction.argrepr
    return is_constant or instruction.opname == "LOAD_ASSERTION_ERROR"


@functools.lru_cache(1024)
def _asserted_at(code: CodeType, offset: int) -> bool | None:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PASSED_OVER]

    def at(start: int) -> dis.Instruction:
        return next(each for each in instructions if each.offset >= start)

    jump = at(offset)
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return None
    jumps_if = jump.opname.endswith("IF_TRUE")
    if _raises_assertion(at(jump.offset + 1)):
        return jumps_if
    return not jumps_if if _raises_assertion(at(jump.argval)) else None


def asserted_truth(frame: FrameType) -> bool | None:
    """If the frame is testing a value, and one outcome fails an `assert` at once, this is the other outcome."""
    return _asserted_at(frame.f_code, frame.f_lasti)


@functools.lru_cache(4096)
def _may_catch(code: CodeType, offset: int, errors: tuple[str, ...]) -> bool:
    """Whether the instruction has a handler, in code that names such an error or has a bare `except`."""
    if not any(entry.start <= offset < entry.end for entry in dis.Bytecode(code).exception_entries):  # type: ignore[attr-defined]
        return False
    opcodes = [each.opname for each in dis.get_instructions(code)]
    catches = "suppress" in code.co_names or "CHECK_EXC_MATCH" in opcodes
    return ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(opcodes) or (
        catches and not {*errors, "Exception", "BaseException"}.isdisjoint(code.co_names)
    )


def may_be_caught(root: CodeType, errors: tuple[str, ...] = _FAILED_CHECKS) -> bool:
    """Whether the user's code, up to the frame of `root`, may handle such an error. Then it cannot be put off."""
    within = itertools.takewhile(lambda frame: frame.f_code is not root, frames())
    return any(
        frame.f_code.co_exceptiontable
        and is_users(frame.f_code.co_filename)
        and _may_catch(frame.f_code, frame.f_lasti, errors)
        for frame in within
    )
