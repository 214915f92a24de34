"""Runs the user's Python in every call, and matches its PyTorch calls with recorded ones. See docs/architecture.md."""
