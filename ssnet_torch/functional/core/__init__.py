"""Masks, precision, normalisation and the container of local features."""
