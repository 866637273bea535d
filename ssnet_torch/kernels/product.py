"""Matrix products outside autocast."""

import torch
from torch import Tensor


def product(a: Tensor, b: Tensor, base: Tensor | None = None) -> Tensor:
    """``a @ b + base``."""
    with torch.autocast(a.device.type, enabled=False):
        return a @ b if base is None else a @ b + base
