"""What is done to pixels: crops, augmentation, patch masks and normalization."""
