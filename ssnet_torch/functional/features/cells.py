"""The colour and texture of square cells, which may lie anywhere in an image (RoI-BoW)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.regions.pooling import quantize

_HUES, _SATURATIONS, _VALUES = 8, 3, 3
_WAVELENGTHS, _ORIENTATIONS = (3, 6, 12), 6
# The envelope's deviation in wavelengths, which makes each filter one octave wide.
_ENVELOPE = 0.56
_MARGIN = 16
# The widest filter is negligible this far beyond the margin.
_REACH = 24

COLOR_WIDTH = _HUES * _SATURATIONS * _VALUES
TEXTURE_WIDTH = 2 * len(_WAVELENGTHS) * _ORIENTATIONS


@full_precision
def hsv_histograms(images: Tensor, corners: Tensor, side: int) -> Tensor:
    """``(B, N, 72)``: the share of each cell's pixels in 8 hues x 3 saturations x 3 values. Red is mid-way in hue 0.

    Cells of ``(B, 3, H, W)`` images have this side, and ``(B, N, 2)`` int64 top left corners, x first.

    Example:
        >>> hsv_histograms(torch.ones(1, 3, 4, 4), torch.tensor([[[2, 0]]]), 2)[0, 0, :4]
        tensor([0., 0., 1., 0.])
    """
    from kornia.color import rgb_to_hsv

    hue, saturation, value = rgb_to_hsv(images.detach().clamp(0, 1)).split(1, dim=1)
    bins = quantize((hue / (2 * math.pi) + 0.5 / _HUES) % 1, _HUES)
    bins = (bins * _SATURATIONS + quantize(saturation, _SATURATIONS)) * _VALUES + quantize(value, _VALUES)
    pixels = _pixels(bins, corners, side)[:, 0]
    counts = images.new_zeros(*corners.shape[:2], COLOR_WIDTH)
    return counts.scatter_add(2, pixels, images.new_ones(()).expand_as(pixels)) / side**2


@full_precision
def gabor_texture(images: Tensor, corners: Tensor, side: int, sizes: Tensor | None = None) -> Tensor:
    """``(B, N, 36)``: each cell's means, then deviations, of the magnitudes of 18 Gabor filters' responses.

    The filters have wavelengths of 3, 6 and 12 pixels, each in 6 directions that turn from x towards y.
    The arguments are those of :func:`hsv_histograms`, and for padded images their own ``(B, 2)`` heights and widths.

    Example:
        >>> stripes = (torch.arange(48) // 3 % 2).float().expand(1, 3, 48, 48)
        >>> int(gabor_texture(stripes, torch.tensor([[[20, 20]]]), 8).argmax())
        6
    """
    from kornia.color import rgb_to_grayscale

    if images.shape[0] == 0:  # The FFT refuses an empty batch.
        return images.new_zeros(0, corners.shape[1], TEXTURE_WIDTH)
    grey, margin = _surround(rgb_to_grayscale(images.detach()), sizes)
    spectrum = torch.fft.fft2(grey)
    down, across = (torch.fft.fftfreq(n, dtype=grey.dtype, device=grey.device) for n in grey.shape[2:])
    angles = torch.arange(_ORIENTATIONS, dtype=grey.dtype, device=grey.device)[:, None] * math.pi / _ORIENTATIONS
    means, deviations = [], []
    for wavelength in _WAVELENGTHS:
        offsets = (down - angles.sin() / wavelength, across - angles.cos() / wavelength)
        # Frequencies wrap round at a half.
        rows, columns = (torch.exp(-2 * (math.pi * _ENVELOPE * wavelength * (f - f.round())) ** 2) for f in offsets)
        response = torch.fft.ifft2(spectrum * (rows[:, :, None] * columns[:, None]))
        pixels = _pixels((response.real.square() + response.imag.square()).sqrt(), corners + margin, side)
        means.append(pixels.mean(3))
        deviations.append(torch.linalg.vector_norm(pixels - means[-1][..., None], dim=3) / side)
    return torch.cat(means + deviations, dim=1).mT


def _surround(grey: Tensor, sizes: Tensor | None) -> tuple[Tensor, int]:
    """``(B, 1, H, W)`` images at zero mean, inside a margin that repeats their borders, and that margin's width."""
    if sizes is None:
        grey = F.pad(grey, (_MARGIN,) * 4, mode="replicate")
        return grey - grey.mean((2, 3), keepdim=True), _MARGIN
    # The FFT treats an image with its margin as periodic, so each is tiled at its own period.
    periods = []
    for axis, side in enumerate(sizes.long().split(1, dim=1), 2):
        place = torch.arange(-_REACH, grey.shape[axis] + 2 * _MARGIN + _REACH, device=grey.device)
        wrapped = place % (side + 2 * _MARGIN)
        index = (wrapped - _MARGIN).clamp(min=0).minimum(side - 1)
        grey = grey.take_along_dim(index[:, None].unsqueeze(5 - axis), axis)
        periods.append((wrapped == place)[:, None].unsqueeze(5 - axis))
    once = periods[0] & periods[1]
    return grey - (grey * once).sum((2, 3), keepdim=True) / once.sum((2, 3), keepdim=True), _MARGIN + _REACH


def _pixels(maps: Tensor, corners: Tensor, side: int) -> Tensor:
    """The ``(B, C, N, side * side)`` values in each cell of ``(B, C, H, W)`` maps."""
    steps, width = torch.arange(side, device=maps.device), maps.shape[3]
    index = (corners[..., 1] * width + corners[..., 0])[..., None] + (steps[:, None] * width + steps).flatten()
    values = maps.flatten(2).gather(2, index.flatten(1)[:, None].expand(-1, maps.shape[1], -1))
    return values.unflatten(2, index.shape[1:])
