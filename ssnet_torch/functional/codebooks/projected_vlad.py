"""Soft VLAD of projected rows, without projecting them."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.codebooks.assignment import soft_form
from ssnet_torch.functional.codebooks.mixture import posteriors, posteriors_backward
from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.core.products import matmul, product_for
from ssnet_torch.kernels.product import product


class _SharedSums(torch.autograd.Function):
    """Shares, and the sums of the rows under them. One product gives the rows' gradient through both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        # As a batch of products, this reads the rows in whatever layout they have.
        shares = masked(posteriors(product(x, weight.T.expand(x.shape[0], -1, -1), bias)), mask)
        ctx.save_for_backward(x, weight, shares)
        return shares, product(shares.mT, x)

    @staticmethod
    def backward(ctx: Any, grad_shares: Tensor, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, shares = ctx.saved_tensors
        grad = posteriors_backward(product(x, grad_sums.mT, grad_shares), shares)
        right = torch.cat([weight.expand_as(grad_sums), grad_sums], dim=1)
        grad_x = product_for(x, torch.cat([grad, shares], dim=2), right) if ctx.needs_input_grad[0] else None
        return grad_x, product(grad.mT, x).sum(0), grad.sum((0, 1)), None


@full_precision
def projected_vlad(
    x: Tensor, projection: Tensor, origin: Tensor, codebook: Tensor, sigma: float | Tensor, mask: Tensor | None
) -> Tensor:
    """``(B, K * D)`` soft :func:`vlad` of ``(x - origin) @ projection.T``, for a ``(D, C)`` projection.

    Scores and sums are linear in the ``(B, N, C)`` rows, so K codewords and K sums are projected in place of the N
    rows. Those outside the mask must be finite.
    """
    projection = projection.to(x.dtype)
    codebook = codebook.to(x.dtype) + matmul(origin[None].to(x.dtype), projection.T)
    center, weight = soft_form(codebook, sigma)
    bias = weight[:, -1] - (weight[:, :-1] * center).sum(1)
    shares, sums = _SharedSums.apply(x, matmul(weight[:, :-1], projection), bias, mask)
    return (matmul(sums, projection.T) - shares.sum(1)[..., None] * codebook).flatten(1)
