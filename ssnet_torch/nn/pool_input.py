"""What the pools that ignore order take: tokens, maps or video, with a mask and weights."""

import torch
from torch import Tensor

from ssnet_torch.functional.core.checks import check_mask
from ssnet_torch.functional.core.masks import count_rows, eager_on_cpu, masked
from ssnet_torch.functional.core.precision import widen


def as_rows(
    pool: object, x: Tensor, channels: int, mask: Tensor | None, weights: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """``(B, N, C)`` rows and their ``(B, N)`` mask and weights, from tokens or from a map of two or three axes.

    The mask also leaves out the cells of no weight, and rows and weights are zero outside it.
    """
    if x.ndim not in (3, 4, 5) or x.shape[2 if x.ndim == 3 else 1] != channels:
        raise ValueError(
            f"{type(pool).__name__} expected {channels} channels, in maps (B, {channels}, H, W), video "
            f"(B, {channels}, T, H, W) or tokens (B, N, {channels}); got {tuple(x.shape)}."
        )
    cells = x.shape[:2] if x.ndim == 3 else (x.shape[0], *x.shape[2:])
    rows = widen(x if x.ndim == 3 else x.flatten(2).mT)
    check_mask(mask, cells)
    mask = None if mask is None else mask.flatten(1)
    if weights is not None:
        if weights.shape != cells:
            raise ValueError(f"Expected weights of shape {tuple(cells)}, got {tuple(weights.shape)}.")
        weights = weights.flatten(1).to(rows.dtype)
        weights = weights if mask is None else torch.where(mask, weights, 0)
        if eager_on_cpu(weights) and (weights < 0).any():
            raise ValueError("weights must not be negative: pass scores through a softmax or a sigmoid first.")
        # Elsewhere reading them would stall the device, so a negative weight gives NaN.
        mask, weights = weights != 0, torch.where(weights < 0, torch.nan, weights)
    return masked(rows, mask), mask, weights


def relative_weights(rows: Tensor, mask: Tensor | None, weights: Tensor) -> Tensor:
    """``(B, N, 1)``: the weights, scaled to a mean of one over the rows that count."""
    total = weights.sum(1)[:, None, None]
    return weights[..., None] / torch.where(total == 0, 1, total) * count_rows(rows, mask)
