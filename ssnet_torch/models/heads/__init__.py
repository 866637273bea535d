"""Heads from descriptors to logits, and their solvers."""
