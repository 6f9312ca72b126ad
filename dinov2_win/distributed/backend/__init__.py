"""A process group that carries CUDA tensors without NCCL, so that DDP and FSDP2 work on Windows."""
