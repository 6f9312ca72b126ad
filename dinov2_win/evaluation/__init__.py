"""Measuring a frozen backbone. Work is cut into the same pieces on any number of ranks, so results are equal."""
