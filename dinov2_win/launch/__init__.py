"""Starting the ranks of a job, on this machine or through Slurm, and watching over them.

`launcher.launch` runs in the process that the user started, and `rank` in each process that it starts.
"""
