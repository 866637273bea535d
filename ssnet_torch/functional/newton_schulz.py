"""The inverse square root of positive semi-definite matrices, by matrix products only."""

import torch
from torch import Tensor

from ssnet_torch.functional.normalize import safe_rsqrt
from ssnet_torch.functional.precision import matmul


def _boldness(iterations: int) -> list[float]:
    """The c of each step ``T = I + E / 2 + c E^2``, where ``E = I - R`` is the residual.

    The usual step has c = 0. A larger c lifts small eigenvalues faster but overshoots, which the last steps repair.
    """
    return ([1.4] * iterations + [1.0, 0.7])[-iterations:]


def inverse_sqrt(a: Tensor, iterations: int) -> Tensor:
    """Approximate ``A^(-1/2)`` of ``(B, C, C)`` matrices by fifth-order Newton-Schulz steps.

    The result is a polynomial in A, so it is finite at any rank, and ``A`` times it approximates ``sqrtm(A)``.
    """
    if iterations < 1:
        raise ValueError(f"iterations must be at least 1, or None for the exact root; got {iterations}.")
    identity = torch.eye(a.shape[1], dtype=a.dtype, device=a.device)
    # The trace keeps the square in range. The square then gives a far tighter bound on the largest eigenvalue.
    coarse = safe_rsqrt(a.diagonal(dim1=1, dim2=2).sum(1))[:, None, None]
    r = a * coarse**2
    square = matmul(r, r)
    fine = safe_rsqrt((square * square).sum((1, 2), keepdim=True))
    square, fine = square * fine, torch.where(fine == 0, 1, fine).sqrt()
    # Rounding leaves a singular matrix with slightly negative eigenvalues, which would diverge without the ridge.
    r = torch.addcmul(4 * torch.finfo(a.dtype).eps * identity, r, fine)
    root = coarse * fine.sqrt()
    for done, c in enumerate(_boldness(iterations), 1):
        step = torch.add((1.5 + c) * identity, r, alpha=-0.5 - 2 * c).add(square, alpha=c)
        root = root * step if done == 1 else matmul(root, step)
        if done < iterations:
            r = matmul(step, matmul(r, step))
            square = matmul(r, r)
    return root
