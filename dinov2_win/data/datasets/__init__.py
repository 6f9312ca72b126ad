"""Indexes of images, as commands work on them: whole files, or their frames and tiles. Nothing here imports torch."""
