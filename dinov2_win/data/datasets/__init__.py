"""Which images there are, and their classes and splits. Nothing here imports torch.

opening.py is the way in. It lists each source (folders.py, archives.py, tables.py), reads classes and splits from the
folders' names (layout.py), leaves out masks and filtered files, and cuts files into frames and tiles (pieces.py).
"""
