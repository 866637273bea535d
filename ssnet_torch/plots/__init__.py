"""Pictures. Each function returns a matplotlib ``Figure``: a notebook shows it, and its ``savefig`` writes it."""

import lazy_loader

# Drawing one kind of picture should not wait for what the others need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
