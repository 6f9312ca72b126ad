"""The vision transformer and its projection head, as plain PyTorch modules.

Parameter names are those of the released weights. Each module computes in the dtype of its input, whatever its weights
are stored in, which gives mixed precision without autocast. `kernels` speeds these modules up afterwards.
"""
