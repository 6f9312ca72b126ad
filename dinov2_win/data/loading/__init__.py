"""Feeding a device: the order of the images, the workers, and batches."""
