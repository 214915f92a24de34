"""The C API, as Python objects."""
