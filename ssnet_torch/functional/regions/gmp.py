"""Generalized max pooling: weights that let rare features count as much as frequent ones (SSNet section 3.2.1)."""

from torch import Tensor

from ssnet_torch.functional.core.checks import check_mask
from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.regions.pooling import check_partition
from ssnet_torch.kernels.gmp import op
from ssnet_torch.kernels.gmp.system import closeness, gmp_system, pairs_in, solve, where_float64_works

# Up to so many rows, such as a map's cells, a GPU solves all of an image's regions as one system.
_FEW_ROWS = 512


@full_precision
def gmp_weights(
    codes: Tensor, xy: Tensor, region: Tensor, num_regions: int, *, lambda1: float, lambda2: float, sigma: float = 1.0
) -> Tensor:
    """Solve ``(K @ K + lambda1 * K + lambda2 * S) w = K @ 1`` in each region (SSNet Eq. 24, 25).

    K holds the codes' dot products and S their closeness in the image. With up to 512 rows in an image, a GPU
    never waits. With more, regions are grouped by size, which synchronises once, and memory follows the sum of the
    squares of their sizes.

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
        >>> import torch
        >>> codes = torch.tensor([[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]])
        >>> gmp_weights(codes, torch.rand(1, 3, 2), torch.zeros(1, 3).long(), 1, lambda1=1.0, lambda2=0.0).sum()
        tensor(1.1667)
    """
    check_partition(codes, region)
    _check(codes, xy, lambda1, lambda2, sigma)
    if not codes.is_cpu and codes.shape[1] <= _FEW_ROWS:
        mask = region >= 0
        pairs = (region[..., None] == region[:, None]) & mask[..., None]
        return _solve_whole(codes, xy, mask, pairs, lambda1, lambda2, sigma)
    inputs = [where_float64_works(x) for x in (codes, xy, region)]
    return op.gmp_weights(*inputs, num_regions, lambda1, lambda2, sigma)[0].to(codes.dtype).to(codes.device)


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
        >>> import torch
        >>> codes, mask = torch.eye(2)[None, None], torch.tensor([[[True, False]]])
        >>> gmp_block_weights(codes, torch.rand(1, 1, 2, 2), mask, lambda1=1.0, lambda2=2.0)
        tensor([[[0.2500, 0.0000]]])
    """
    _check(codes, xy, lambda1, lambda2, sigma)
    check_mask(mask, codes.shape[:-1])
    return _solve_whole(codes, xy, mask, pairs_in(mask), lambda1, lambda2, sigma)


def _solve_whole(
    codes: Tensor, xy: Tensor, mask: Tensor, pairs: Tensor, lambda1: float, lambda2: float, sigma: float
) -> Tensor:
    """The weights of ``(..., n, C)`` codes from one n x n system, in which only the given pairs are coupled."""
    rows, xy = precise_rows(codes, mask), precise_rows(xy, mask)
    matrix, gram = gmp_system(rows @ rows.mT, closeness(xy, sigma), pairs.to(rows.device), lambda1, lambda2)
    return solve(matrix, gram.sum(-1)).to(codes.dtype).to(codes.device)


def precise_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Rows in float64, since a Gram matrix squares the condition number, with the masked ones at zero."""
    check_mask(mask, x.shape[:-1])
    return where_float64_works(masked(x, mask)).double()


def _check(codes: Tensor, xy: Tensor, lambda1: float, lambda2: float, sigma: float) -> None:
    if codes.shape[-1] == 0:
        raise ValueError(f"Expected codes with at least one channel, got shape {tuple(codes.shape)}.")
    if xy.shape != (*codes.shape[:-1], 2):
        raise ValueError(f"Expected xy of shape {(*codes.shape[:-1], 2)}, got {tuple(xy.shape)}.")
    if lambda1 < 0 or lambda2 < 0 or sigma <= 0:
        raise ValueError(f"Expected lambda1 >= 0, lambda2 >= 0 and sigma > 0, got {lambda1}, {lambda2} and {sigma}.")
