"""Labeling each pixel from a frozen backbone's patch tokens: by a linear probe (probe.py), or by patch k-NN."""
