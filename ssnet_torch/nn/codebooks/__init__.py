"""Codebooks and encoders."""
