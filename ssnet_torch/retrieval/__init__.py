"""Index image files, search them, and score retrieval."""

import lazy_loader

# Searching should not wait for torchmetrics to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
