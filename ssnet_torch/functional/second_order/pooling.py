"""Second-order pooling: the mean or the maximum of outer products, and the mean's logarithm and square root.

With ``A = X.T @ X`` and ``G = X @ X.T``, any ``f(A) = A g(A)`` is also ``X.T @ g(G) @ X``. So the matrix functions
work on whichever of the C x C and N x N matrices is smaller.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ssnet_torch.functional.core.checks import check_mask
from ssnet_torch.functional.core.masks import count_rows, masked, nan_unless_finite
from ssnet_torch.functional.core.normalize import safe_rsqrt
from ssnet_torch.functional.core.precision import full_precision, widest
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.functional.second_order.newton_schulz import iterated_sqrt, newton_schulz, wide_enough
from ssnet_torch.functional.second_order.spectral import spectral_log1p, spectral_sqrt
from ssnet_torch.functional.second_order.symmetric import upper, upper_congruence
from ssnet_torch.kernels.second_order_max.op import outer_max


def _rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Checked features, with zeros where masked and at least one row for each image."""
    if x.ndim != 3 or x.shape[2] == 0 or not x.is_floating_point():
        raise ValueError(f"Expected float features of shape (B, N, C) with C > 0, got {x.dtype} {tuple(x.shape)}.")
    check_mask(mask, x.shape[:2])
    x = masked(x, mask)
    return x.sum(1, keepdim=True) if x.shape[1] == 0 else x


def _mean_product(products: Tensor, rows: Tensor, mask: Tensor | None, unit: bool) -> tuple[Tensor, Tensor]:
    """A or G from the unscaled products, and the factor on them, which is NaN unless an image's rows are finite."""
    trace = products.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    if unit:
        factor = rows.shape[2] * safe_rsqrt(trace).square()
    else:
        factor = (1 + nan_unless_finite(trace)) / count_rows(rows, mask)
    return products * factor, factor


def _of_smaller(rows: Tensor, wide: Tensor, mask: Tensor | None, unit: bool, function: Callable[..., Tensor]) -> Tensor:
    """Upper of ``function(A)``, formed from the rows in a wider dtype. With ``divided``, the function is g."""
    if rows.shape[1] < rows.shape[2]:
        g, factor = _mean_product(matmul(wide, wide.mT), wide, mask, unit)
        return upper_congruence(rows, function(g, divided=True) * factor)
    return upper(function(_mean_product(matmul(wide.mT, wide), wide, mask, unit)[0], divided=False)).to(rows.dtype)


@full_precision
def unit_rms(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Scale each image's ``(B, N, C)`` features so that the mean eigenvalue of their mean outer product is one."""
    rows = _rows(x, mask)
    energy = rows.square().sum((1, 2), keepdim=True) / (count_rows(rows, mask) * x.shape[2])
    return x if x.shape[1] == 0 else rows * safe_rsqrt(energy)


@full_precision
def second_order_average(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The upper triangle of A, the mean of the rows' outer products (SSNet Eq. 27).

    Args:
        x: ``(B, N, C)``.
        mask: ``(B, N)`` bool, True where a row counts.

    Returns:
        ``(B, C * (C + 1) / 2)``, in the order of ``torch.triu_indices``; zeros where no row counts.

    Example:
        >>> second_order_average(torch.tensor([[[1.0, 2.0], [3.0, -4.0]]]))
        tensor([[ 5., -5., 10.]])
    """
    rows = _rows(x, mask)
    return upper(_mean_product(matmul(rows.mT, rows), rows, mask, unit=False)[0])


@full_precision
def second_order_max(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The upper triangle of the element-wise maximum of the rows' outer products (SSNet Eq. 28).

    Shapes are those of :func:`second_order_average`. Of rows that tie, one gets the whole gradient.

    Example:
        >>> second_order_max(torch.tensor([[[1.0, 2.0], [3.0, -4.0]]]))
        tensor([[ 9.,  2., 16.]])
    """
    x = _rows(x, mask)
    if mask is not None and mask.shape[1] > 0:
        # A zero row would beat negative products. A copy of a row that counts changes nothing.
        counted = mask.to(torch.uint8).argmax(1)[:, None, None].expand(-1, 1, x.shape[2])
        x = torch.where(mask[..., None], x, x.gather(1, counted))
    return outer_max(x + nan_unless_finite(x.detach().sum(1, keepdim=True)))[0]


@full_precision
def second_order_log1p(x: Tensor, mask: Tensor | None = None, *, eps: float, unit: bool = False) -> Tensor:
    """The upper triangle of ``logm(I + A / eps)``: :func:`second_order_log` less the constant ``log(eps) * I``."""
    rows = _rows(x, mask)
    return _of_smaller(rows, widest(rows), mask, unit, partial(spectral_log1p, eps=eps))


def second_order_log(x: Tensor, mask: Tensor | None = None, *, eps: float) -> Tensor:
    """The upper triangle of ``logm(A + eps * I)``, where A is the mean outer product (SSNet Eq. 29 and 31).

    Shapes are those of :func:`second_order_average`.

    Example:
        >>> second_order_log(torch.tensor([[[3.0, 0.0]]]), eps=1.0).exp()
        tensor([[10.,  1.,  1.]])
    """
    triangles = second_order_log1p(x, mask, eps=eps)
    index = torch.arange(x.shape[2], device=x.device)
    diagonal = (index * (2 * x.shape[2] - index + 1) // 2).expand(x.shape[0], -1)
    return triangles.scatter_add(1, diagonal, triangles.new_full(diagonal.shape, math.log(eps)))


@full_precision
def second_order_sqrt(
    x: Tensor, mask: Tensor | None = None, *, iterations: int | None = None, unit: bool = False
) -> Tensor:
    """The upper triangle of ``sqrtm(A)``, where A is the mean outer product.

    Shapes are those of :func:`second_order_average`.

    Args:
        x: ``(B, N, C)``.
        mask: ``(B, N)`` bool, True where a row counts.
        iterations: That many Newton-Schulz steps, with matrix products only. None is exact, by eigendecomposition.
        unit: Whether A is first scaled to a mean eigenvalue of one.

    Example:
        >>> second_order_sqrt(torch.tensor([[[3.0, 4.0]]]))
        tensor([[1.8000, 2.4000, 3.2000]])
    """
    rows = _rows(x, mask)
    if iterations is None:
        return _of_smaller(rows, widest(rows), mask, unit, spectral_sqrt)
    root = partial(newton_schulz if unit else iterated_sqrt, iterations=iterations)
    return _of_smaller(rows, wide_enough(rows, iterations), mask, unit, root)
