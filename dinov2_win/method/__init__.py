"""The DINOv2 method. Start reading at `dinov2.py`."""
