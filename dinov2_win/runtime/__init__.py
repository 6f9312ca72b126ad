"""Only `slurm._Task` lives here, since queued Slurm jobs of the first release hold that name."""
