"""Scoring a run's result while it trains."""
