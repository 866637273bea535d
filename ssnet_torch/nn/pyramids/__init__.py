"""Pyramids and match kernels."""
