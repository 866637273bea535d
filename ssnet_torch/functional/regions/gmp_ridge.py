"""Generalized max pooling of whole images, with a plain ridge for its penalty (SSNet Eq. 18 and 22)."""

import torch
from torch import Tensor

from ssnet_torch.functional.core.masks import count_rows
from ssnet_torch.functional.core.normalize import l2_normalize, safe_rsqrt
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.regions.gmp import precise_rows
from ssnet_torch.functional.regions.rows import weigh_outer_products
from ssnet_torch.kernels.gmp.system import solve


@full_precision
def gmp_ridge_weights(codes: Tensor, mask: Tensor | None = None, *, ridge: float) -> Tensor:
    """The ``(B, N)`` weights ``(K + ridge * I)^-1 @ 1`` of ``(B, N, C)`` codes (SSNet Eq. 22); 0 for masked rows.

    Example:
        >>> gmp_ridge_weights(torch.tensor([[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]]), ridge=1.0)
        tensor([[0.3333, 0.3333, 0.5000]])
    """
    _check_ridge(ridge)
    rows = precise_rows(codes, mask)
    weights = solve(_system(rows, ridge), torch.ones_like(rows[..., 0])).to(codes.dtype).to(codes.device)
    return weights if mask is None else torch.where(mask, weights, 0)


@full_precision
def generalized_max_pool(codes: Tensor, mask: Tensor | None = None, *, ridge: float) -> Tensor:
    """Pool ``(B, N, C)`` codes to the ``(B, C)`` vector whose dot product with each of them is nearest to 1.

    It solves the smaller of the C x C system of SSNet Eq. 18 and the N x N system of Eq. 22, which agree.

    Example:
        >>> generalized_max_pool(torch.tensor([[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]]), ridge=1e-6)
        tensor([[1.0000, 1.0000]])
    """
    _check_ridge(ridge)
    return _pool(precise_rows(codes, mask), ridge).to(codes.dtype).to(codes.device)


@full_precision
def unit_max_pool(codes: Tensor, mask: Tensor | None, weights: Tensor | None = None, *, ridge: float) -> Tensor:
    """:func:`generalized_max_pool` at unit length, with the ridge in units of the image's mean squared code length.

    The ``(B, N, C)`` codes must be zero outside the ``(B, N)`` mask. ``weights`` say how many times each one counts.
    """
    _check_ridge(ridge)
    rows = precise_rows(codes, None)
    count, targets = count_rows(rows, mask), None
    if weights is not None:
        weights = weights.to(rows)[..., None]
        targets = weigh_outer_products(torch.ones_like(weights), weights)
        rows, count = rows * targets, weights.sum(1, keepdim=True)
        count = torch.where(count == 0, 1, count)
    energy = (rows.square().sum((1, 2), keepdim=True) / count)[:, 0]
    scale = safe_rsqrt(energy.detach().to(codes.dtype))
    pooled = _pool(rows, torch.where(scale == 0, 1, ridge * energy), targets).to(codes.dtype)
    return l2_normalize(pooled * (scale * energy.detach().to(codes.dtype))).to(codes.device)


def _check_ridge(ridge: float) -> None:
    if ridge <= 0:
        raise ValueError(f"ridge must be positive, since the codes' Gram matrix can be singular; got {ridge}.")


def _system(rows: Tensor, ridge: float | Tensor) -> Tensor:
    """``rows @ rows.mT + ridge * I``."""
    matrix = rows @ rows.mT
    matrix.diagonal(dim1=-2, dim2=-1).add_(ridge)
    return matrix


def _pool(rows: Tensor, ridge: float | Tensor, targets: Tensor | None = None) -> Tensor:
    """The vector whose dot products with the rows are nearest to 1 or to ``targets``, from the smaller system."""
    if rows.shape[-2] > rows.shape[-1]:
        return solve(_system(rows.mT, ridge), (rows if targets is None else rows * targets).sum(-2))
    weights = solve(_system(rows, ridge), torch.ones_like(rows[..., 0]) if targets is None else targets[..., 0])
    return (weights[..., None, :] @ rows)[..., 0, :]
