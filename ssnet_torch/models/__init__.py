"""Backbones, recipes, heads, fitting, saving and loading."""
