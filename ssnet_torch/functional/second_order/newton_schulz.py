"""The square root of positive semi-definite matrices and its inverse, by matrix products only."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.core.normalize import safe_rsqrt
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.functional.second_order.spectral import widest
from ssnet_torch.kernels.product import product

# Rounding gives a singular matrix tiny negative eigenvalues, which each step multiplies by 8. These many steps leave
# them harmless, and already resolve all but the eigenvalues near the rounding error itself.
_MOST_STEPS = {torch.float32: 6, torch.float64: 14}


class _Square(torch.autograd.Function):
    """``R @ R``. R and its changes are symmetric, so one product gives the part of the gradient that matters."""

    @staticmethod
    def forward(ctx: Any, r: Tensor) -> Tensor:
        ctx.save_for_backward(r)
        return product(r, r)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (r,) = ctx.saved_tensors
        return product(r, grad + grad.mT)


class _Sandwich(torch.autograd.Function):
    """``T @ R @ T``, likewise. ``R @ T @ T`` is the same in exact arithmetic, but amplifies rounding errors."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, r: Tensor) -> Tensor:
        half = product(t, r)
        ctx.save_for_backward(t, half)
        return product(half, t)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        t, half = ctx.saved_tensors
        return product(grad + grad.mT, half), product(product(t, grad), t)


def _boldness(iterations: int) -> list[float]:
    """The c of each step ``T = I + E / 2 + c E^2``, where ``E = I - R`` is the residual.

    The usual step has c = 0. A larger c lifts small eigenvalues faster but overshoots, which the last steps repair.
    With these values no eigenvalue ends worse off than after as many usual steps, to within 1e-9.
    """
    return ([1.3] * iterations + [0.6, 0.375])[-iterations:]


def wide_enough(x: Tensor, iterations: int) -> Tensor:
    """``x`` in a dtype that bears this many steps. The matrix must be formed in that dtype too."""
    return x if iterations <= _MOST_STEPS[torch.float32] else widest(x)


def iterated_sqrt(a: Tensor, iterations: int, *, divided: bool = False) -> Tensor:
    """Approximate ``sqrtm(A)`` of ``(B, C, C)`` matrices, over A if ``divided``, by fifth-order Newton-Schulz steps.

    The result is a polynomial in A, so it is finite at any rank. Steps beyond those that the dtype can use are skipped.
    """
    if iterations < 1:
        raise ValueError(f"iterations must be at least 1, or None for the exact root; got {iterations}.")
    iterations = min(iterations, _MOST_STEPS[a.dtype])
    identity = torch.eye(a.shape[1], dtype=a.dtype, device=a.device)
    # The trace only keeps the square in range, and cancels out. The square bounds the largest eigenvalue far better.
    coarse = safe_rsqrt(a.detach().diagonal(dim1=1, dim2=2).sum(1))[:, None, None]
    r = a * coarse**2
    square = _Square.apply(r)
    fine = safe_rsqrt((square * square).sum((1, 2), keepdim=True))
    shrink = torch.where(fine == 0, 1, fine).sqrt()
    r, square, root = r * shrink, square * fine, coarse * shrink.sqrt()
    for done, c in enumerate(_boldness(iterations), 1):
        step = torch.add((1.5 + c) * identity, r, alpha=-0.5 - 2 * c).add_(square, alpha=c)
        # The first R is A times the square of root, so A's product with the first step is also half of T R T.
        half = matmul(step, r) if done == 1 and not divided else None
        if half is not None:
            root = half / torch.where(root == 0, 1, root)
        else:
            root = root * step if done == 1 else matmul(root, step)
        if done < iterations:
            r = _Sandwich.apply(step, r) if half is None else matmul(half, step)
            square = _Square.apply(r)
    return root
