"""Choosing how to take a step on this machine. Start reading at `planner.py`."""
