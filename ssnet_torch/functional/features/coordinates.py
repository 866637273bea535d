"""Spatial Coordinate Coding (Koniusz and Mikolajczyk, 2011)."""

import math

import torch
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision


@full_precision
def append_coordinates(x: Tensor, xy: Tensor, alpha: float, angle: Tensor | None = None) -> Tensor:
    """``[sqrt(1 - alpha) x, sqrt(alpha) xy]``, so that squared distances mix appearance and position by ``alpha``.

    Args:
        x: ``(B, N, C)``.
        xy: ``(B, N, 2)`` in [0, 1].
        alpha: The weight of the coordinates, in [0, 1].
        angle: ``(B, N)`` radians. They join ``xy`` as points on a circle whose diameter is the image's side.

    Example:
        >>> append_coordinates(torch.tensor([[[1.0]]]), torch.tensor([[[0.5, 1.0]]]), alpha=0.36)
        tensor([[[0.8000, 0.3000, 0.6000]]])
    """
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be in [0, 1], got {alpha}.")
    if angle is not None:
        xy = torch.cat([xy, 0.5 * torch.stack([angle.cos(), angle.sin()], dim=-1)], dim=-1)
    factors = torch.cat([x.new_full(x.shape[-1:], math.sqrt(1 - alpha)), x.new_full(xy.shape[-1:], math.sqrt(alpha))])
    return torch.cat([x, xy.to(x.dtype)], dim=-1) * factors
