"""The name under which the first release pickled its Slurm jobs."""

from dinov2_win.launch.slurm import _Task

__all__ = ["_Task"]
