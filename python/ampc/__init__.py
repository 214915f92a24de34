"""Compiles a whole fp32 PyTorch training step into a mixed-precision one."""

from ampc import amp, optimizers, parallel
from ampc._check import CheckReport
from ampc._errors import Error, FallbackWarning, OverflowWarning
from ampc._explain.explanation import Explanation
from ampc._explain.profile import Profile
from ampc._explain.regions import explain
from ampc._overflows.overflow import Cause, Overflow
from ampc._region.evaluation import compile_forward
from ampc._region.watch import overflows
from ampc._settings import LossScale
from ampc._step.compile import compile_step
from ampc._step.result import StepResult
from ampc._step.step import Step

# pyproject.toml and CMakeLists.txt read it from here.
__version__ = "0.1.0"

__all__ = [
    "Cause",
    "CheckReport",
    "Error",
    "Explanation",
    "FallbackWarning",
    "LossScale",
    "Overflow",
    "OverflowWarning",
    "Profile",
    "Step",
    "StepResult",
    "amp",
    "compile_forward",
    "compile_step",
    "explain",
    "optimizers",
    "overflows",
    "parallel",
]
