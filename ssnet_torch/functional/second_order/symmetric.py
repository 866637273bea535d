"""Upper triangles of symmetric matrices."""

import torch
from torch import Tensor

from ssnet_torch.functional.core.products import matmul

# A wide product is formed this many rows at a time, which skips most of the lower triangle and its memory.
_STRIP = 256


def upper(a: Tensor) -> Tensor:
    """The upper triangles of ``(B, C, C)`` matrices, row by row (SSNet Eq. 31): ``(B, C * (C + 1) / 2)``."""
    rows, columns = torch.triu_indices(a.shape[1], a.shape[2], device=a.device)
    return a.flatten(1).gather(1, columns.add(rows, alpha=a.shape[2]).expand(a.shape[0], -1))


def upper_congruence(x: Tensor, middle: Tensor) -> Tensor:
    """Upper of ``X.T @ M @ X``, for ``(B, N, C)`` X and symmetric ``(B, N, N)`` M, which may be of a wider dtype."""
    mixed = matmul(middle, x.to(middle.dtype)).to(x.dtype)
    strips = [upper(matmul(x[..., top : top + _STRIP].mT, mixed[..., top:])) for top in range(0, x.shape[2], _STRIP)]
    return torch.cat(strips, 1) if len(strips) > 1 else strips[0]
