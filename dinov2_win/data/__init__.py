"""From files to batches. Only the modules that make training crops import torch."""
