"""Kernels between two sets of descriptors, ``(n, F)`` and ``(m, F)``, in memory O(nm + (n + m)F)."""

import torch
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.kernels.intersection.op import pair_sums


@full_precision
def intersection_kernel(a: Tensor, b: Tensor) -> Tensor:
    """The ``(n, m)`` sums of element-wise minima (DSPMK Eq. 2); positive semi-definite on non-negative rows.

    Example:
        >>> intersection_kernel(torch.tensor([[0.5, 0.5]]), torch.tensor([[0.25, 0.75], [1.0, 0.0]]))
        tensor([[0.7500, 0.5000]])
    """
    return pair_sums(*_comparable(a, b), False)


@full_precision
def chi2_distance(a: Tensor, b: Tensor) -> Tensor:
    """The ``(n, m)`` sums of ``(x - y) ** 2 / (|x| + |y|)``, where 0 / 0 is 0.

    On signed rows this is the usual distance between their positive parts plus that between their negative parts.

    Example:
        >>> chi2_distance(torch.tensor([[1.0, 0.0, 0.0]]), torch.tensor([[3.0, 2.0, 0.0]]))
        tensor([[3.]])
    """
    return pair_sums(*_comparable(a, b), True)


def chi2_kernel(a: Tensor, b: Tensor, gamma: float | Tensor = 1.0) -> Tensor:
    """The ``(n, m)`` RBF chi-squared kernel ``exp(-gamma * chi2_distance(a, b))``, as scikit-learn defines it.

    Example:
        >>> chi2_kernel(torch.eye(2), torch.eye(2), gamma=0.5)
        tensor([[1.0000, 0.3679],
                [0.3679, 1.0000]])
    """
    return torch.exp(-gamma * chi2_distance(a, b))


@full_precision
def linear_kernel(a: Tensor, b: Tensor) -> Tensor:
    """The ``(n, m)`` dot products.

    Example:
        >>> linear_kernel(torch.ones(1, 3), torch.ones(2, 3))
        tensor([[3., 3.]])
    """
    a, b = _comparable(a, b)
    return matmul(a, b.T)


def _comparable(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both sets in one floating type; counts become float32."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(f"Expected rows of shapes (n, F) and (m, F), got {tuple(a.shape)} and {tuple(b.shape)}.")
    if a.device != b.device:
        raise ValueError(f"Expected both sets of rows on one device, got {a.device} and {b.device}.")
    dtype = torch.float64 if torch.float64 in (a.dtype, b.dtype) else torch.float32
    return a.to(dtype), b.to(dtype)
