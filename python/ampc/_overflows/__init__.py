"""Reports and repairs of values that were not finite."""
