"""Measuring a frozen backbone. Start with tasks.py, which has a probe fit a head, and scores that.

Work is cut into the same pieces on any number of ranks, so the results do not depend on that number.
"""
