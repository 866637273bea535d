"""SIFT descriptors on a regular grid."""

import math
import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.core.normalize import l2_normalize, power_normalize, safe_rsqrt
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.functional.features.images import as_floats, constant, image_sides
from ssnet_torch.kernels.dense_sift.op import grid_length, upright_sift

# Brightness, red against green, and yellow against blue.
_PLANES = ((0.299, 0.587, 0.114), (2**-0.5, -(2**-0.5), 0.0), (6**-0.5, 6**-0.5, -2 * 6**-0.5))
# Where the cells' centres lie along each axis, in bins from the descriptor's centre.
_OFFSETS = (-1.5, -0.5, 0.5, 1.5)
_BIN_ANGLE = math.pi / 4

Sides = tuple[Tensor, ...]
"""The images' heights and widths without their padding, each ``(B, 1)`` or ``(1, 1)``."""


def dense_sift(
    images: Tensor,
    step: int = 4,
    bin_size: int = 4,
    *,
    root: bool = False,
    opponent: bool = False,
    rotation_invariant: bool = False,
    min_contrast: float = 1e-4,
) -> LocalFeatures:
    """Dense SIFT with the grid, layout and normalisation of VLFeat's ``vl_dsift`` in its flat-window mode.

    Args:
        images: ``(B, 3, H, W)`` uint8, or floats in [0, 1]; H and W over ``3 * bin_size``.
        step: Pixels between descriptors.
        bin_size: Pixels between the 4 x 4 cells of a descriptor.
        root: RootSIFT: the square root of the L1-normalised descriptor.
        opponent: Describe two opponent colour planes after brightness, each normalised alone, so that C = 384.
        rotation_invariant: Turn each patch to its dominant angle first.
        min_contrast: A patch whose mean gradient is no longer than this is flat: its descriptor and angle are zero.

    Returns:
        ``values`` of ``(B, N, 128)``, row by row, with ``xy``, the dominant ``angle`` and the patch's mean ``color``.

    Example:
        >>> dense_sift(torch.rand(2, 3, 32, 48)).values.shape
        torch.Size([2, 45, 128])
    """
    return dense_sift_scales(images, step, [bin_size], root, opponent, rotation_invariant, min_contrast)[0]


@full_precision
def dense_sift_scales(
    images: Tensor,
    step: int,
    bin_sizes: Sequence[int],
    root: bool,
    opponent: bool,
    rotation_invariant: bool,
    min_contrast: float,
    sizes: Tensor | None = None,
) -> list[LocalFeatures]:
    """:func:`dense_sift` for each bin size. They share the maps of the gradients' orientations.

    Images that were padded by repeating their last row and column come with their own ``(B, 2)`` ``sizes``.
    """
    # The windows and the lattice need actual numbers, where torch.compile would make settings that vary symbolic.
    step, bin_sizes = operator.index(step), [operator.index(bin_size) for bin_size in bin_sizes]
    for bin_size in bin_sizes:
        _check(images, step, bin_size)
    images = as_floats(images)
    mix, sides = constant(_PLANES[: 3 if opponent else 1], images), image_sides(images, sizes)
    by_kernel = _suits_kernel(images) and sizes is None and not rotation_invariant
    maps = None if by_kernel else _orientation_maps((mix[:, :, None, None] * images[:, None]).sum(2), sides)
    scales = []
    for bin_size in bin_sizes:
        windows = constant(_windows(bin_size), images)
        ys, xs = (_positions(grid_length(n, step, bin_size), step, images) + 1.5 * bin_size for n in images.shape[2:])
        centres = _grid(xs, ys)
        if maps is None:
            values, histograms, color = upright_sift(images, mix, windows, step, bin_size, root, min_contrast)
            angle = _dominant_angle(histograms)
        else:
            cells = _drop_flat(_upright_cells(maps, sides, step, bin_size), min_contrast)
            angle = _dominant_angle((cells[:, :, 0] * windows[1, :, None]).sum(2))
            if rotation_invariant:
                cells = _drop_flat(_turned_cells(maps, sides, centres, angle, bin_size), min_contrast)
            values = _normalize((cells * windows[0, :, None]).flatten(3), root).flatten(2)
            color = _mean_colors(images, xs, ys, bin_size)
        extent = torch.stack(sides[::-1], dim=2).expand(images.shape[0], -1, -1)
        xy, mask = (centres + 0.5) / extent, (centres + 1.5 * bin_size < extent).all(2)
        scales.append(LocalFeatures(values=values, xy=xy, mask=mask, angle=angle, color=color))
    return scales


def _check(images: Tensor, step: int, bin_size: int) -> None:
    if images.ndim != 4 or images.shape[1] != 3:
        raise ValueError(f"Expected images of shape (B, 3, H, W), got {tuple(images.shape)}.")
    if step < 1 or bin_size < 1:
        raise ValueError(f"step and bin_size must be at least 1, got {step} and {bin_size}.")
    height, width = images.shape[2:]
    if min(height, width) <= 3 * bin_size:
        raise ValueError(
            f"bin_size={bin_size} needs sides of {3 * bin_size + 1} pixels, got {height} x {width}: "
            "lower it, or use nn.DenseSIFT, which enlarges small images."
        )


def _suits_kernel(images: Tensor) -> bool:
    wants_gradient = images.requires_grad and torch.is_grad_enabled()
    # An exported model should run without this package.
    return images.is_cpu and images.dtype == torch.float32 and not wants_gradient and not torch.compiler.is_exporting()


def _positions(count: int, spacing: int, like: Tensor) -> Tensor:
    return torch.arange(0, count * spacing, spacing, dtype=like.dtype, device=like.device)


def _grid(xs: Tensor, ys: Tensor) -> Tensor:
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).flatten(0, 1)


def _windows(bin_size: int) -> tuple:
    """The weights of the 16 cells in the descriptor, and in the histogram that gives the dominant angle.

    The first is the mean over each cell of a Gaussian two bins wide. The second is one bin wide, so that the corners,
    which a rotation moves out of the square, hardly count.
    """
    pixels = range(1 - bin_size, bin_size)
    wide = [sum([math.exp(-((i / bin_size + at) ** 2) / 8) for i in pixels]) / len(pixels) for at in _OFFSETS]
    narrow = [math.exp(-(at**2) / 2) for at in _OFFSETS]
    return tuple([a * b for a in weights for b in weights] for weights in (wide, narrow))


def _share(turns: Tensor) -> Tensor:
    """The weight of an orientation bin that lies so many bins away, round the circle."""
    return (1 - (torch.remainder(turns + 4, 8) - 4).abs()).relu()


def _orientation_maps(planes: Tensor, sides: Sides) -> Tensor:
    """Share each gradient's length between the two nearest of eight orientations: ``(B, P, 8, H, W)``."""
    dx, dy = _slope(planes, sides[1])[:, :, None], _slope(planes.mT, sides[0]).mT[:, :, None]
    square = dx * dx + dy * dy
    inverse = safe_rsqrt(square)
    turns = torch.atan2(dy, torch.where(inverse == 0, 1, dx)) / _BIN_ANGLE
    length, below = square * inverse, turns.detach().floor()
    above, index = length * (turns - below), below.long()
    maps = planes.new_zeros(*planes.shape[:2], 8, *planes.shape[2:])
    return maps.scatter_add_(2, torch.cat([index, index + 1], dim=2) & 7, torch.cat([length - above, above], dim=2))


def _slope(x: Tensor, side: Tensor) -> Tensor:
    """Differences along the last axis of ``(B, P, H, W)`` planes: central ones, but one-sided at an image's borders."""
    pixels = _positions(x.shape[-1], 1, x)
    factor = torch.where((pixels == 0) | (pixels == side - 1), 1.0, 0.5)[:, None, None]
    padded = torch.cat([x[..., :1], x, x[..., -1:]], dim=-1)
    return (padded[..., 2:] - padded[..., :-2]) * factor


def _triangles(length: int, side: Tensor, spacing: int, bin_size: int) -> Tensor:
    """Matrices whose rows are triangular filters, ``spacing`` apart. What overhangs a border falls on its pixel."""
    centres, pixels = _positions((length - 1) // spacing + 1, spacing, side)[:, None], _positions(length, 1, side)
    weights, last = (bin_size - (pixels - centres).abs()).relu(), side[..., None] - 1
    overhang = weights * (weights - 1) / 2 * ((pixels == 0) | (pixels == last))
    return (weights * (pixels <= last) + overhang) / bin_size**2


def _separable(maps: Tensor, down: Tensor, across: Tensor) -> Tensor:
    # Products rather than convolutions, which CUDA runs in TF32 by default.
    return matmul(down, matmul(maps, across.mT))


def _smooth(maps: Tensor, sides: Sides, spacing: int, bin_size: int) -> Tensor:
    filters = (_triangles(n, side, spacing, bin_size) for n, side in zip(maps.shape[-2:], sides, strict=True))
    return _separable(maps, *(matrix[0] if matrix.shape[0] == 1 else matrix[:, None, None] for matrix in filters))


def _upright_cells(maps: Tensor, sides: Sides, step: int, bin_size: int) -> Tensor:
    """The histograms ``(B, N, P, 16, 8)`` of each descriptor's cells."""
    # Neighbouring descriptors share cells, whose centres all lie on a lattice of this spacing.
    spacing = math.gcd(step, bin_size)
    lattice = _smooth(maps, sides, spacing, bin_size).permute(0, 3, 4, 1, 2).contiguous()
    rows, columns = (grid_length(side, step, bin_size) for side in maps.shape[-2:])
    hop, apart = step // spacing, bin_size // spacing
    cells = [lattice[:, y * apart :: hop, x * apart :: hop][:, :rows, :columns] for y in range(4) for x in range(4)]
    return torch.stack(cells, dim=-2).flatten(1, 2)


def _turned_cells(maps: Tensor, sides: Sides, centres: Tensor, angle: Tensor, bin_size: int) -> Tensor:
    """As :func:`_upright_cells`, with the cells' places and orientations measured from each descriptor's angle."""
    height, width = maps.shape[-2:]
    offsets = constant(_OFFSETS, maps) * bin_size
    u, v = _grid(offsets, offsets).unbind(1)
    # A NaN image already has NaN maps; its angles must not become addresses.
    cos, sin = angle.cos().nan_to_num()[..., None], angle.sin().nan_to_num()[..., None]
    x, y = centres[:, :1] + cos * u - sin * v, centres[:, 1:] + sin * u + cos * v
    x, y = x.clamp(max=sides[1][..., None] - 1), y.clamp(max=sides[0][..., None] - 1)
    grid = torch.stack([2 * x / (width - 1) - 1, 2 * y / (height - 1) - 1], dim=-1)
    cells = F.grid_sample(
        _smooth(maps, sides, 1, bin_size).flatten(1, 2), grid, padding_mode="border", align_corners=True
    )
    cells = cells.unflatten(1, (maps.shape[1], 8)).permute(0, 3, 1, 4, 2)
    bins = _positions(8, 1, maps)
    return matmul(cells, _share(bins - bins[:, None] + angle[..., None, None, None] / _BIN_ANGLE))


def _drop_flat(cells: Tensor, min_contrast: float) -> Tensor:
    return cells * (cells.sum((-2, -1), keepdim=True) > 16 * min_contrast)


def _dominant_angle(histograms: Tensor) -> Tensor:
    """The peak of ``(B, N, 8)`` histograms, interpolated so that gradients of one direction give exactly that."""
    peak, index = histograms.max(-1, keepdim=True)
    before, after = histograms.gather(-1, (index + 7) & 7), histograms.gather(-1, (index + 1) & 7)
    spread = peak + before + after - 3 * torch.minimum(before, after)
    angle = ((index + (after - before) / spread.clamp(min=1e-12)) * _BIN_ANGLE)[..., 0]
    # The remainder of a tiny negative number rounds up to the divisor, so it is taken twice.
    return angle.remainder(math.tau).remainder(math.tau)


def _normalize(x: Tensor, root: bool) -> Tensor:
    x = l2_normalize(x).clamp(max=0.2)
    if root:
        return power_normalize(x) * safe_rsqrt(x.sum(-1, keepdim=True))
    return l2_normalize(x)


def _mean_colors(images: Tensor, xs: Tensor, ys: Tensor, bin_size: int) -> Tensor:
    down, across = (
        ((_positions(side, 1, images) - centres[:, None]).abs() <= 1.5 * bin_size).to(images.dtype)
        for side, centres in ((images.shape[2], ys), (images.shape[3], xs))
    )
    return _separable(images, down, across).flatten(2).mT / (3 * bin_size + 1) ** 2
