"""Layers: pools that replace average pooling, and the stages that recipes are made of."""
