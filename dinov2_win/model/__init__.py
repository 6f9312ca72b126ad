"""The networks, in plain PyTorch. Each computes in the dtype of its input, whatever its weights are stored in."""
