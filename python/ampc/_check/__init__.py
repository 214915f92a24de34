"""Compares a compiled step with eager fp32."""

from ampc._check.compare import compare_with_eager
from ampc._check.report import CheckReport

__all__ = ["CheckReport", "compare_with_eager"]
