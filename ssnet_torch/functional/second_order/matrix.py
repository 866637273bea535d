"""The logarithm and the square root of matrices that the caller has formed."""

import math

import torch
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision, widen
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.functional.second_order.newton_schulz import iterated_sqrt, wide_enough
from ssnet_torch.functional.second_order.spectral import spectral_log1p, spectral_sqrt


def _symmetrize(a: Tensor) -> Tensor:
    if a.ndim != 3 or a.shape[1] != a.shape[2]:
        raise ValueError(f"Expected matrices of shape (B, C, C), got {tuple(a.shape)}.")
    return (a + a.mT) / 2


@full_precision
def matrix_log(a: Tensor, eps: float = 1e-3) -> Tensor:
    """``logm(A + eps * I)`` of ``(B, C, C)`` symmetric matrices (SSNet Eq. 29). Negative eigenvalues count as zero.

    Example:
        >>> matrix_log(torch.tensor([[[3.0, 0.0], [0.0, 0.0]]]), eps=1.0)
        tensor([[[1.3863, 0.0000],
                 [0.0000, 0.0000]]])
    """
    return spectral_log1p(_symmetrize(a), eps) + math.log(eps) * torch.eye(a.shape[1], dtype=a.dtype, device=a.device)


@full_precision
def _lifted_sqrt(a: Tensor, iterations: int, rounding: float) -> Tensor:
    wide = wide_enough(_symmetrize(a), iterations)
    # The caller's rounding may have made eigenvalues negative, and the iteration diverges on those.
    noise = max(8 * torch.finfo(a.dtype).eps, rounding / math.sqrt(a.shape[1]))
    ridge = noise * torch.linalg.matrix_norm(wide.detach(), keepdim=True)
    lifted = wide + ridge * torch.eye(a.shape[1], dtype=wide.dtype, device=a.device)
    return _symmetrize(matmul(wide, iterated_sqrt(lifted, iterations, divided=True))).to(a.dtype)


def matrix_sqrt(a: Tensor, iterations: int | None = None) -> Tensor:
    """``sqrtm(A)`` of ``(B, C, C)`` symmetric matrices.

    Args:
        a: ``(B, C, C)``.
        iterations: None is exact, and counts negative eigenvalues as zero. A number takes that many Newton-Schulz
            steps, with matrix products only, and needs matrices that are positive semi-definite but for rounding.

    Example:
        >>> matrix_sqrt(torch.tensor([[[5.0, 4.0], [4.0, 5.0]]])).round(decimals=4)
        tensor([[[2., 1.],
                 [1., 2.]]])
    """
    if iterations is None:
        return spectral_sqrt(_symmetrize(widen(a)))
    return _lifted_sqrt(a, iterations, torch.finfo(a.dtype).eps)
