"""Generalized max pooling of whole images, with a plain ridge for its penalty (SSNet Eq. 18 and 22)."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.core.masks import count_rows
from ssnet_torch.functional.core.normalize import l2_normalize, safe_rsqrt, sum_of_squares
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.core.products import product_for
from ssnet_torch.functional.regions.gmp import precise_rows
from ssnet_torch.kernels.gmp_system import solve
from ssnet_torch.kernels.product import product

# Up to this condition number, float32 gives the pooled vector to about 1e-5.
_MILD = 256


@full_precision
def gmp_ridge_weights(codes: Tensor, mask: Tensor | None = None, *, ridge: float) -> Tensor:
    """The ``(B, N)`` weights ``(K + ridge * I)^-1 @ 1`` of ``(B, N, C)`` codes (SSNet Eq. 22); 0 for masked rows.

    Example:
        >>> gmp_ridge_weights(torch.tensor([[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]]), ridge=1.0)
        tensor([[0.3333, 0.3333, 0.5000]])
    """
    _check_ridge(ridge)
    rows = precise_rows(codes, mask)
    weights = _solve(_system(rows, ridge), torch.ones_like(rows[..., 0])).to(codes.dtype).to(codes.device)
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
    rows = precise_rows(codes, mask)
    return _RidgePool.apply(rows, rows.new_full((*rows.shape[:-2], 1), ridge)).to(codes.dtype).to(codes.device)


@full_precision
def unit_max_pool(codes: Tensor, mask: Tensor | None, *, ridge: float) -> Tensor:
    """:func:`generalized_max_pool` at unit length, with the ridge in units of the image's mean squared code length.

    The ``(B, N, C)`` codes must be zero outside the ``(B, N)`` mask.
    """
    _check_ridge(ridge)
    # In these units the condition number is at most 1 + N / ridge. A GPU may be set to round float32 products to TF32.
    rows = codes if codes.is_cpu and codes.shape[1] <= _MILD * ridge else precise_rows(codes, None)
    energy = (sum_of_squares(rows, 1, 2) / count_rows(rows, mask))[:, 0]
    scale = safe_rsqrt(energy.detach().to(codes.dtype))
    pooled = _RidgePool.apply(rows, torch.where(scale == 0, 1, ridge * energy)).to(codes.dtype)
    return l2_normalize(pooled * (scale * energy.detach().to(codes.dtype))).to(codes.device)


def _check_ridge(ridge: float) -> None:
    if ridge <= 0:
        raise ValueError(f"ridge must be positive, since the codes' Gram matrix can be singular; got {ridge}.")


def _system(rows: Tensor, ridge: float | Tensor) -> Tensor:
    """``rows @ rows.mT + ridge * I``, ready for :func:`_solve`."""
    matrix = product(rows, rows.mT)
    matrix.diagonal(dim1=-2, dim2=-1).add_(ridge)
    # Only mild systems come in float32, and rounding cannot make those indefinite.
    return torch.linalg.cholesky_ex(matrix).L if rows.dtype == torch.float32 else matrix


def _solve(system: Tensor, target: Tensor) -> Tensor:
    if system.dtype == torch.float32:
        return torch.cholesky_solve(target[..., None], system)[..., 0]
    return solve(system, target)


def _mix(weights: Tensor, rows: Tensor) -> Tensor:
    return product(weights[..., None, :], rows)[..., 0, :]


def _solve_smaller(rows: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The smaller system, its solution, and the pooled vector."""
    if rows.shape[-2] > rows.shape[-1]:
        system = _system(rows.mT, ridge)
        pooled = _solve(system, rows.sum(-2))
        return system, pooled, pooled
    system = _system(rows, ridge)
    weights = _solve(system, torch.ones_like(rows[..., 0]))
    return system, weights, _mix(weights, rows)


class _RidgePool(torch.autograd.Function):
    """The rows' gradient is of rank two, so the backward needs none of autograd's full matrix products."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ridge: Tensor) -> Tensor:
        system, solution, pooled = _solve_smaller(rows, ridge)
        ctx.save_for_backward(rows, ridge, system, solution, pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, ridge, *saved = ctx.saved_tensors
        # A second derivative needs to know how these came about.
        system, solution, pooled = _solve_smaller(rows, ridge) if torch.is_grad_enabled() else saved
        if rows.shape[-2] > rows.shape[-1]:
            adjoint = pull = _solve(system, grad)
            weights, reach = 1 - _mix(pooled, rows.mT), _mix(pull, rows.mT)
        else:
            adjoint = reach = _solve(system, _mix(grad, rows.mT))
            weights, pull = solution, grad - _mix(reach, rows)
        grad_rows = product_for(rows, torch.stack([weights, -reach], -1), torch.stack([pull, pooled], -2))
        return grad_rows, -(adjoint * solution).sum(-1, keepdim=True)
