"""Compiled regions: forward and backward passes whose loss and update are someone else's."""
