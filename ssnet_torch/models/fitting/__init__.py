"""Fit a model's stages and its head to data."""
