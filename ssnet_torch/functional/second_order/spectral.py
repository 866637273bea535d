"""Exact functions of positive semi-definite matrices, with one backward that is safe on tied and zero eigenvalues."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.core.masks import nan_unless_finite
from ssnet_torch.functional.core.precision import widest
from ssnet_torch.functional.core.products import matmul


def _on_eigenvalues(t: Tensor, eps: float | None, divided: bool) -> tuple[Tensor, Tensor]:
    """The function and its slope at each eigenvalue. What would be infinite at zero is zero there."""
    inverse = torch.where(t > 0, 1 / t, 0)
    value, slope = (t.sqrt(), inverse.sqrt() / 2) if eps is None else ((t / eps).log1p(), 1 / (t + eps))
    if divided:
        return value * inverse, (slope - value * inverse) * inverse
    return value, slope


class _NoSecondDerivative(torch.autograd.Function):
    """Passes a gradient on, and raises if it is differentiated with respect to the matrix that it depends on."""

    generate_vmap_rule = True

    @staticmethod
    def forward(grad: Tensor, matrix: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(
            "The matrix logarithm and the exact square root have no second derivative here: "
            "use the square root with a number of iterations."
        )


class _Spectral(torch.autograd.Function):
    """A function of the matrix ``a``, from its eigenvalues ``t`` and ``vectors`` and the function's values there."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, t: Tensor, vectors: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        return matmul(vectors * value[:, None].to(a.dtype), vectors.mT)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, t, vectors, value, slope = ctx.saved_tensors
        gap = t[:, :, None] - t[:, None]
        # At this gap, the rounding error of a divided difference equals the error of taking the mean slope for it.
        tied = gap.abs() <= torch.finfo(t.dtype).eps ** (1 / 3) * (t[:, :, None] + t[:, None])
        loewner = torch.where(
            tied, (slope[:, :, None] + slope[:, None]) / 2, (value[:, :, None] - value[:, None]) / gap
        )
        inner = matmul(matmul(vectors.mT, grad), vectors) * loewner.to(grad.dtype)
        grad = matmul(matmul(vectors, inner), vectors.mT)
        return _NoSecondDerivative.apply(grad, a) if torch.is_grad_enabled() else grad, None, None, None, None


def _spectral(a: Tensor, eps: float | None, divided: bool) -> Tensor:
    # One matrix with NaN would make eigh raise for the whole batch.
    t, vectors = torch.linalg.eigh(widest(a.detach().nan_to_num(0, 0, 0)))
    # Only the decomposition needs float64. The products are as accurate without it as the result can be.
    vectors = vectors.to(a.dtype) + nan_unless_finite(a.flatten(1))[..., None]
    # Eigenvalues within the rounding error of the input or of the solver are zeros of a deficient rank.
    noise = max(torch.finfo(a.dtype).eps, a.shape[1] * torch.finfo(t.dtype).eps)
    t = torch.where(t > noise * t[:, -1:], t, 0)
    return _Spectral.apply(a, t, vectors, *_on_eigenvalues(t, eps, divided))


def spectral_sqrt(a: Tensor, *, divided: bool = False) -> Tensor:
    """Map each eigenvalue t of ``(B, C, C)`` matrices to ``sqrt(t)``, over t if ``divided``; zero stays zero."""
    return _spectral(a, None, divided)


def spectral_log1p(a: Tensor, eps: float, *, divided: bool = False) -> Tensor:
    """Like :func:`spectral_sqrt`, with ``log(1 + t / eps)`` for ``sqrt(t)``."""
    if not eps > 0:
        raise ValueError(f"eps must be positive, since the log of a singular matrix is infinite; got {eps}.")
    return _spectral(a, eps, divided)
