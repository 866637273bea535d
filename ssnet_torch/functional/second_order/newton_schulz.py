"""The square root of positive semi-definite matrices and its inverse, by matrix products only."""

import torch
from torch import Tensor

from ssnet_torch.functional.core.normalize import safe_rsqrt
from ssnet_torch.functional.core.precision import widest
from ssnet_torch.functional.core.products import baddbmm, matmul

# Rounding gives a singular matrix tiny negative eigenvalues, which each step multiplies by 8. These many steps leave
# them harmless, and already resolve all but the eigenvalues near the rounding error itself.
_MOST_STEPS = {torch.float32: 6, torch.float64: 14}


def _quadratic_coefficients(iterations: int) -> list[float]:
    """The c of each step ``T = I + E / 2 + c E^2``, where ``E = I - R`` is the residual.

    The usual step has c = 0. A larger c lifts small eigenvalues faster but overshoots, which the last steps repair.
    With these values no eigenvalue ends worse off than after as many usual steps, to within 1e-9.
    """
    return ([1.3] * iterations + [0.6, 0.375])[-iterations:]


def wide_enough(x: Tensor, iterations: int) -> Tensor:
    """``x`` in a dtype that is precise enough for this many steps. The matrix must be formed in that dtype too."""
    return x if iterations <= _MOST_STEPS[torch.float32] else widest(x)


def newton_schulz(a: Tensor, iterations: int, *, divided: bool = False) -> Tensor:
    """Approximate ``sqrtm(A)``, over A if ``divided``, of ``(B, C, C)`` matrices whose trace is 0 or from 1 to C.

    The result is a polynomial in A, so it is finite at any rank. Steps beyond those that the dtype can use are skipped.
    """
    if iterations < 1:
        raise ValueError(f"iterations must be at least 1, or None for the exact root; got {iterations}.")
    first, *others = _quadratic_coefficients(min(iterations, _MOST_STEPS[a.dtype]))
    identity = torch.eye(a.shape[1], dtype=a.dtype, device=a.device)
    # The square's norm bounds the largest eigenvalue far better than the trace does.
    square = matmul(a, a)
    shrink = (square * square).sum((1, 2), keepdim=True).clamp(min=1e-16) ** -0.25
    r = a * shrink
    step = torch.add((1.5 + first) * identity, r, alpha=-0.5 - 2 * first).addcmul(square, shrink**2, value=first)
    half = matmul(step, r)
    root = step if divided else half
    for done, c in enumerate(others):
        # R @ T @ T equals T @ R @ T in exact arithmetic, but amplifies rounding errors.
        r = matmul(matmul(step, r) if done else half, step)
        step = baddbmm(torch.add(identity, r, alpha=(-0.5 - 2 * c) / (1.5 + c)), r, r, beta=1.5 + c, alpha=c)
        root = matmul(root, step)
    return root * shrink ** (0.5 if divided else -0.5)


def iterated_sqrt(a: Tensor, iterations: int, *, divided: bool = False) -> Tensor:
    """:func:`newton_schulz` for matrices of any scale."""
    # The scale cancels out, so it needs no gradient.
    trace = a.detach().diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    scale = safe_rsqrt(trace)
    return newton_schulz(a * scale**2, iterations, divided=divided) * (scale if divided else scale * trace)
