"""Starting the ranks of a job, on this machine or through Slurm, and watching over them."""
