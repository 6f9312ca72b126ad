"""Labeling each pixel from a frozen backbone's patch tokens: by a linear probe (linear.py), or by patch k-NN."""
