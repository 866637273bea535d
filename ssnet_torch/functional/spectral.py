"""Exact functions of positive semi-definite matrices, with one backward that is safe on tied and zero eigenvalues."""

from typing import Any

import torch
from torch import Tensor


def widest(x: Tensor) -> Tensor:
    """``x`` in float64 on devices that have it."""
    return x if x.device.type == "mps" else x.double()


def _on_eigenvalues(t: Tensor, eps: float | None, divided: bool) -> tuple[Tensor, Tensor]:
    """The function and its slope at each eigenvalue. What would be infinite at zero is zero there."""
    inverse = torch.where(t > 0, 1 / t, 0)
    value, slope = (t.sqrt(), inverse.sqrt() / 2) if eps is None else ((t / eps).log1p(), 1 / (t + eps))
    if divided:
        return value * inverse, (slope - value * inverse) * inverse
    return value, slope


class _Spectral(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, eps: float | None, divided: bool) -> Tensor:
        # One matrix with NaN would make eigh raise for the whole batch.
        finite = a.isfinite().flatten(1).all(1)[:, None, None]
        t, vectors = torch.linalg.eigh(widest(torch.where(finite, a, 0)))
        vectors = torch.where(finite, vectors, torch.nan)
        # Eigenvalues within the rounding error of the input or of the solver are zeros of a deficient rank.
        noise = max(torch.finfo(a.dtype).eps, a.shape[1] * torch.finfo(t.dtype).eps)
        t = torch.where(t > noise * t[:, -1:], t, 0)
        value, slope = _on_eigenvalues(t, eps, divided)
        ctx.save_for_backward(t, vectors, value, slope)
        return ((vectors * value[:, None]) @ vectors.mT).to(a.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        t, vectors, value, slope = ctx.saved_tensors
        gap = t[:, :, None] - t[:, None]
        # At this gap, the rounding error of a divided difference equals the error of taking the mean slope for it.
        tied = gap.abs() <= torch.finfo(t.dtype).eps ** (1 / 3) * (t[:, :, None] + t[:, None])
        loewner = torch.where(
            tied, (slope[:, :, None] + slope[:, None]) / 2, (value[:, :, None] - value[:, None]) / gap
        )
        with torch.autocast(grad.device.type, enabled=False):
            inner = loewner * (vectors.mT @ grad.to(t.dtype) @ vectors)
            return (vectors @ inner @ vectors.mT).to(grad.dtype), None, None


def spectral_sqrt(a: Tensor, *, divided: bool = False) -> Tensor:
    """Map each eigenvalue t of ``(B, C, C)`` matrices to ``sqrt(t)``, over t if ``divided``; zero stays zero."""
    return _Spectral.apply(a, None, divided)


def spectral_log1p(a: Tensor, eps: float, *, divided: bool = False) -> Tensor:
    """Like :func:`spectral_sqrt`, with ``log(1 + t / eps)`` for ``sqrt(t)``."""
    if not eps > 0:
        raise ValueError(f"eps must be positive, since the log of a singular matrix is infinite; got {eps}.")
    return _Spectral.apply(a, eps, divided)
