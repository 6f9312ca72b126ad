"""What Windows lacks: how ranks find each other, and a `torch.distributed` backend for them."""
