"""CIELAB from sRGB under D65, as formulas and as the integer tables that SLIC reads."""

import functools

import torch
from torch import Tensor

# Linear RGB to XYZ over the white point, in 4096ths. Each row sums to 4096, so that greys have no chroma.
TO_XYZ = ((1777, 1541, 778), (871, 2929, 296), (73, 448, 3575))
# Steps of an sRGB channel in the table: a multiple of 255, so that 8-bit images lose nothing.
LEVELS = 1020


def _linear(srgb: Tensor) -> Tensor:
    return torch.where(srgb > 0.04045, ((srgb.clamp(min=0.04045) + 0.055) / 1.055) ** 2.4, srgb / 12.92)


def _cube_root(xyz: Tensor) -> Tensor:
    return torch.where(xyz > 0.008856, xyz.clamp(min=0.008856) ** (1 / 3), 7.787 * xyz + 16 / 116)


def rgb_to_lab(rgb: Tensor) -> Tensor:
    """``(..., 3)`` Lab from sRGB in [0, 1], with no constant to copy to the device."""
    r, g, b = (_linear(rgb) / 4096).unbind(-1)
    x, y, z = _cube_root(torch.stack([(r * p).add(g, alpha=q).add(b, alpha=s) for p, q, s in TO_XYZ])).unbind()
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], dim=-1)


@functools.cache
def tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Linear light in units of 2^-16 for each sRGB level, and Lab's cube root in 2^-14 for each 2^-13 of XYZ."""
    linear = _linear(torch.linspace(0, 1, LEVELS + 1, dtype=torch.float64, device="cpu")) * 2**16
    root = _cube_root(torch.linspace(0, 1, 2**13 + 1, dtype=torch.float64, device="cpu")) * 2**14
    return linear.round().int().to(device), root.round().int().to(device)
