"""Generalized max pooling: weights that let rare features count as much as frequent ones (SSNet section 3.2.1)."""

import torch
from torch import Tensor

from ssnet_torch.functional.checks import check_mask
from ssnet_torch.functional.masks import masked
from ssnet_torch.functional.precision import full_precision
from ssnet_torch.functional.regions import check_partition
from ssnet_torch.kernels import gmp as operator
from ssnet_torch.kernels.gmp_system import closeness, gmp_system, solve, where_float64_works


@full_precision
def gmp_weights(
    codes: Tensor, xy: Tensor, region: Tensor, num_regions: int, *, lambda1: float, lambda2: float, sigma: float = 1.0
) -> Tensor:
    """Solve ``(K @ K + lambda1 * K + lambda2 * S) w = K @ 1`` in each region (SSNet Eq. 24, 25).

    K holds the codes' dot products and S their closeness in the image. Regions are grouped by size, which
    synchronises a GPU once, and memory follows the sum of the squares of their sizes.

    Args:
        codes: ``(B, N, C)``. The lambdas depend on their scale; 1 and 0.1 suit codes of unit length.
        xy: ``(B, N, 2)`` positions in [0, 1].
        region: ``(B, N)`` int64 in ``[0, num_regions)``, or -1 for rows left out.
        num_regions: R.
        lambda1: The penalty on the pooled vector's length.
        lambda2: The penalty on weight that is close together in the image.
        sigma: How far closeness reaches.

    Returns:
        ``(B, N)`` weights, 0 where the region is -1.

    Example:
        >>> codes = torch.tensor([[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]])
        >>> gmp_weights(codes, torch.rand(1, 3, 2), torch.zeros(1, 3).long(), 1, lambda1=1.0, lambda2=0.0).sum()
        tensor(1.1667)
    """
    check_partition(codes, region)
    _check(codes, xy, lambda1, lambda2, sigma)
    inputs = [where_float64_works(x) for x in (codes, xy, region)]
    return operator.gmp_weights(*inputs, num_regions, lambda1, lambda2, sigma)[0].to(codes.dtype).to(codes.device)


@full_precision
def gmp_block_weights(
    codes: Tensor, xy: Tensor, mask: Tensor, *, lambda1: float, lambda2: float, sigma: float = 1.0
) -> Tensor:
    """:func:`gmp_weights` for regions laid out in blocks of one size, such as a grid's. It never synchronises.

    Args:
        codes: ``(B, R, n, C)``.
        xy: ``(B, R, n, 2)``.
        mask: ``(B, R, n)`` bool, False for padding.

    Returns:
        ``(B, R, n)`` weights, 0 for padding.

    Example:
        >>> codes, mask = torch.eye(2)[None, None], torch.tensor([[[True, False]]])
        >>> gmp_block_weights(codes, torch.rand(1, 1, 2, 2), mask, lambda1=1.0, lambda2=2.0)
        tensor([[[0.2500, 0.0000]]])
    """
    _check(codes, xy, lambda1, lambda2, sigma)
    rows, xy = _rows(codes, mask), _rows(xy, mask)
    matrix, gram = gmp_system(rows @ rows.mT, closeness(xy, sigma), mask.to(rows.device), lambda1, lambda2)
    return solve(matrix, gram.sum(-1)).to(codes.dtype).to(codes.device)


@full_precision
def gmp_ridge_weights(codes: Tensor, mask: Tensor | None = None, *, ridge: float) -> Tensor:
    """The ``(B, N)`` weights ``(K + ridge * I)^-1 @ 1`` of ``(B, N, C)`` codes (SSNet Eq. 22); 0 for masked rows.

    Example:
        >>> gmp_ridge_weights(torch.tensor([[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]]), ridge=1.0)
        tensor([[0.3333, 0.3333, 0.5000]])
    """
    rows = _rows(codes, mask)
    weights = _solve_ridge(rows, torch.ones_like(rows[..., 0]), ridge).to(codes.dtype).to(codes.device)
    return weights if mask is None else torch.where(mask, weights, 0)


@full_precision
def generalized_max_pool(codes: Tensor, mask: Tensor | None = None, *, ridge: float) -> Tensor:
    """Pool ``(B, N, C)`` codes to the ``(B, C)`` vector whose dot product with each of them is nearest to 1.

    It solves the smaller of the C x C system of SSNet Eq. 18 and the N x N system of Eq. 22, which agree.

    Example:
        >>> generalized_max_pool(torch.tensor([[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]]), ridge=1e-6)
        tensor([[1.0000, 1.0000]])
    """
    rows = _rows(codes, mask)
    if rows.shape[-2] > rows.shape[-1]:
        pooled = _solve_ridge(rows.mT, rows.sum(-2), ridge)
    else:
        pooled = (_solve_ridge(rows, torch.ones_like(rows[..., 0]), ridge)[..., None, :] @ rows)[..., 0, :]
    return pooled.to(codes.dtype).to(codes.device)


def _solve_ridge(rows: Tensor, target: Tensor, ridge: float) -> Tensor:
    if ridge <= 0:
        raise ValueError(f"ridge must be positive, since the codes' Gram matrix can be singular; got {ridge}.")
    return solve(rows @ rows.mT + ridge * torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device), target)


def _rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Rows in float64, since a Gram matrix squares the condition number, with the masked ones at zero."""
    check_mask(mask, x.shape[:-1])
    return where_float64_works(masked(x, mask)).double()


def _check(codes: Tensor, xy: Tensor, lambda1: float, lambda2: float, sigma: float) -> None:
    if xy.shape != (*codes.shape[:-1], 2):
        raise ValueError(f"Expected xy of shape {(*codes.shape[:-1], 2)}, got {tuple(xy.shape)}.")
    if lambda1 < 0 or lambda2 < 0 or sigma <= 0:
        raise ValueError(f"Expected lambda1 >= 0, lambda2 >= 0 and sigma > 0, got {lambda1}, {lambda2} and {sigma}.")
