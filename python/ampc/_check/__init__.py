"""Compares a compiled step with eager fp32."""
