"""Measuring this machine, for `benchmark` and `doctor`."""
