"""Traces an optimizer's `step` into an update rule of the IR. See docs/optimizers.md."""
