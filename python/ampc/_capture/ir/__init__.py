"""Builds the text of the compiler's input IR."""
