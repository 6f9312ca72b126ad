"""What Windows lacks: how ranks find each other, and a `torch.distributed` backend for them.

A process starts with a `Placement` (placement.py), meets the other ranks (rendezvous.py), chooses a backend
(connect.py), and ends up with a `DistContext` (context.py), which is what the other packages use. The backend that
stands in for NCCL is in `backend/`, whose `__init__.py` gives an overview.
"""
