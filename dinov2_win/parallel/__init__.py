"""Spreading a method's networks over the ranks. Only `replicas.py` knows DDP, and only `fsdp.py` FSDP2."""
