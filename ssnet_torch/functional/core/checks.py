"""The checks of shape that layers share. They read no values, so they never make the host wait for a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_mask(mask: Tensor | None, shape: Sequence[int]) -> None:
    """Raise unless the mask is None, or bool and of this shape."""
    if mask is not None and (mask.dtype != torch.bool or mask.shape != shape):
        raise ValueError(f"Expected a bool mask of shape {tuple(shape)}, got {mask.dtype} {tuple(mask.shape)}.")


def check_rows(x: Tensor, width: int, mask: Tensor | None = None) -> None:
    """Raise unless ``x`` is ``(B, N, width)`` floats and ``mask`` is ``(B, N)`` bool."""
    if x.ndim != 3 or x.shape[2] != width or not x.is_floating_point():
        raise ValueError(f"Expected float features of shape (B, N, {width}), got {x.dtype} {tuple(x.shape)}.")
    check_mask(mask, x.shape[:2])


def check_width(layer: object, x: Tensor, width: int) -> None:
    """Raise unless the last axis has the width that a layer was built for."""
    if x.shape[-1] != width:
        raise ValueError(f"{type(layer).__name__} expected {width} features, got shape {tuple(x.shape)}.")


def check_maps(layer: object, maps: Tensor, channels: int) -> None:
    """Raise unless maps are ``(B, channels, H, W)``."""
    if maps.ndim != 4 or maps.shape[1] != channels:
        raise ValueError(
            f"{type(layer).__name__} expected {channels} channels, in maps of shape (B, {channels}, H, W); "
            f"got {tuple(maps.shape)}."
        )


def check_reduce(reduce: str) -> None:
    """Raise unless codes can be pooled in this way."""
    if reduce not in ("mean", "max"):
        raise ValueError(f"reduce must be 'mean' or 'max', got {reduce!r}.")
