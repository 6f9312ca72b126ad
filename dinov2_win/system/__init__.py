"""The operating system, its GPUs, files and logs: most of what differs between Windows and Linux.

`scripts/bootstrap.py` runs before anything is installed, and imports `console`, `gpus`, `interrupts`, `processes`,
`versions` and `windows`. Those may import only the standard library.
"""
