"""Applying a finished model to new images: `embed` and `predict`."""
