"""Training with Lightning, and the papers' evaluation protocols."""

import lazy_loader

# Evaluating and predicting should not wait for Lightning to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
