"""Superpixels, saliency and generalized max pooling."""
