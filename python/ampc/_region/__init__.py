"""Regions: compiled forward and backward passes, for loops that keep their own loss and optimizer."""
