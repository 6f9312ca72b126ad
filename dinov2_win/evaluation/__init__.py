"""Measuring a frozen backbone. Start with protocols.py, which runs k-NN, the linear probe or logistic regression.

Work is cut into the same pieces on any number of ranks, so the results do not depend on that number.
"""
