"""Second-order pooling: the mean or the maximum of outer products, and the mean's logarithm and square root.

With ``A = X.T @ X`` and ``G = X @ X.T``, any ``f(A) = A g(A)`` is also ``X.T @ g(G) @ X``. So the matrix functions
work on whichever of the C x C and N x N matrices is smaller.
"""

import math

import torch
from torch import Tensor

from ssnet_torch.functional.checks import check_mask
from ssnet_torch.functional.masks import masked, nan_unless_finite
from ssnet_torch.functional.newton_schulz import inverse_sqrt, wide_enough
from ssnet_torch.functional.normalize import safe_rsqrt, sum_of_squares
from ssnet_torch.functional.precision import full_precision
from ssnet_torch.functional.spectral import spectral_log1p, spectral_sqrt, widest
from ssnet_torch.functional.symmetric import gram, upper, upper_congruence
from ssnet_torch.kernels.second_order_max import outer_max


def _rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Checked features, with zeros where masked and at least one row for each image."""
    if x.ndim != 3 or x.shape[2] == 0 or not x.is_floating_point():
        raise ValueError(f"Expected float features of shape (B, N, C) with C > 0, got {x.dtype} {tuple(x.shape)}.")
    check_mask(mask, x.shape[:2])
    x = masked(x, mask)
    return x.sum(1, keepdim=True) if x.shape[1] == 0 else x


def _count(rows: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return rows.new_full((), rows.shape[1])
    return mask.sum(1).clamp(min=1).to(rows.dtype)[:, None, None]


def _factor(x: Tensor, mask: Tensor | None) -> Tensor:
    """The ``(B, N, C)`` X whose ``X.T @ X`` is the mean outer product of the rows that count."""
    x = _rows(x, mask)
    return x * (_count(x, mask).rsqrt() * _one_if_finite(x))


def _one_if_finite(x: Tensor) -> Tensor:
    """``(B, 1, 1)``: one for an image whose features are finite, and NaN for the others."""
    return 1 + nan_unless_finite(x.detach().sum(1, keepdim=True))


@full_precision
def unit_rms(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Scale each image's ``(B, N, C)`` features so that the mean eigenvalue of their mean outer product is one."""
    rows = _rows(x, mask)
    energy = sum_of_squares(rows, 1, 2) / (_count(rows, mask) * x.shape[2])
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
        tensor([[ 5.0000, -5.0000, 10.0000]])
    """
    return upper(gram(_factor(x, mask)))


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
    return outer_max(x * _one_if_finite(x))[0]


@full_precision
def second_order_log1p(x: Tensor, mask: Tensor | None = None, *, eps: float) -> Tensor:
    """The upper triangle of ``logm(I + A / eps)``: :func:`second_order_log` less the constant ``log(eps) * I``."""
    x = _factor(x, mask)
    if x.shape[1] < x.shape[2]:
        return upper_congruence(x, spectral_log1p(gram(widest(x).mT), eps, divided=True))
    return upper(spectral_log1p(gram(widest(x)), eps)).to(x.dtype)


def second_order_log(x: Tensor, mask: Tensor | None = None, *, eps: float) -> Tensor:
    """The upper triangle of ``logm(A + eps * I)``, where A is the mean outer product (SSNet Eq. 29 and 31).

    Shapes are those of :func:`second_order_average`.

    Example:
        >>> second_order_log(torch.tensor([[[3.0, 0.0]]]), eps=1.0).exp()
        tensor([[10.,  1.,  1.]])
    """
    triangles = second_order_log1p(x, mask, eps=eps)
    index = torch.arange(x.shape[2], device=x.device)
    diagonal = index * (2 * x.shape[2] - index + 1) // 2
    return triangles.index_add_(1, diagonal, triangles.new_full((x.shape[0], x.shape[2]), math.log(eps)))


@full_precision
def second_order_sqrt(x: Tensor, mask: Tensor | None = None, *, iterations: int | None = None) -> Tensor:
    """The upper triangle of ``sqrtm(A)``, where A is the mean outer product.

    Shapes are those of :func:`second_order_average`.

    Args:
        x: ``(B, N, C)``.
        mask: ``(B, N)`` bool, True where a row counts.
        iterations: That many Newton-Schulz steps, with matrix products only. None is exact, by eigendecomposition.

    Example:
        >>> second_order_sqrt(torch.tensor([[[3.0, 4.0]]]))
        tensor([[1.8000, 2.4000, 3.2000]])
    """
    x = _factor(x, mask)
    wide = widest(x) if iterations is None else wide_enough(x, iterations)
    if x.shape[1] < x.shape[2]:
        g = gram(wide.mT)
        return upper_congruence(
            x, spectral_sqrt(g, divided=True) if iterations is None else inverse_sqrt(g, iterations)
        )
    a = gram(wide)
    return upper(spectral_sqrt(a) if iterations is None else inverse_sqrt(a, iterations, times_a=True)).to(x.dtype)
