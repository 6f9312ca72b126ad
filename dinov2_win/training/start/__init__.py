"""What happens before a run's first step. Start reading at `setup.py`."""
