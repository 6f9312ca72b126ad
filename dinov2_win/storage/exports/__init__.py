"""Writing a backbone for other programs."""
