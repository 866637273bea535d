"""The linear system of SSNet Eq. 25, for a stack of regions padded to one size."""

import torch
from torch import Tensor


def where_float64_works(x: Tensor) -> Tensor:
    """The same tensor, moved to the CPU if its device has no float64."""
    return x.cpu() if x.is_mps else x


def solve(matrix: Tensor, target: Tensor) -> Tensor:
    """Solve ``(..., n, n)`` systems for ``(..., n)`` targets without waiting for a GPU to report errors."""
    return torch.linalg.solve_ex(matrix, target[..., None]).result[..., 0]


def closeness(xy: Tensor, sigma: float) -> Tensor:
    """The ``(..., n, n)`` matrix S of Eq. 24, from ``(..., n, 2)`` positions."""
    x, y = (xy / (2 * sigma**2)).unbind(-1)
    return torch.exp(-(x[..., None] - x[..., None, :]).abs() - (y[..., None] - y[..., None, :]).abs())


def gmp_system(gram: Tensor, near: Tensor, mask: Tensor, lambda1: float, lambda2: float) -> tuple[Tensor, Tensor]:
    """The float64 matrices ``K @ K + lambda1 * K + lambda2 * S`` and ``K``, under a ``(..., n)`` mask.

    Padding gets a row of the identity in the first and zeros in the second, so its weight comes out as zero.
    """
    pairs = mask[..., None] & mask[..., None, :]
    gram = torch.where(pairs, gram, 0)
    matrix = (gram @ gram).add(gram, alpha=lambda1).add(torch.where(pairs, near, 0), alpha=lambda2)
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    # Repeated codes make the system singular when lambda2 is 0, and zero codes make all of it zero.
    ridge = 1e-12 * diagonal.detach().sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1) + 1e-100
    diagonal.add_(torch.where(mask, ridge, 1))
    return matrix, gram
