"""Measures this machine for `benchmark` (start at `suite.py`), and checks it for `doctor` (start at `checks.py`)."""
