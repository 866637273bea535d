"""Bring images of more than 8 bits to 8, on one scale for a whole data set."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

# The values that are shown as black and as white.
Range = tuple[float, float]

_INTEGER_WHITES = [2**bits - 1 for bits in range(8, 17)]
# Resampling leaves values a little outside their nominal range.
_OVERSHOOT = 0.05
# As shares of the scale: 12-bit values on a 16-bit scale are dim, and 8-bit values are blank.
_DIM, _BLANK = 1 / 15, 1 / 200
_SAMPLED_PIXELS = 2**16


@dataclasses.dataclass
class DeepImage:
    """An image with more than 8 bits a sample.

    Attributes:
        values: ``(H, W, 1)`` or ``(H, W, 3)``, as stored.
        alpha: ``(H, W)`` uint8, if it has transparency.
        white: The largest value that its format holds. Floats and 32-bit integers declare none.
        inverted: Whether the lowest value stands for white.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    white: int | None = None
    inverted: bool = False

    @functools.cached_property
    def extent(self) -> Range:
        """Its lowest and highest values, without stray pixels and marks for missing data."""
        step = max(1, round((self.values[..., 0].size / _SAMPLED_PIXELS) ** 0.5))
        values = self.values[::step, ::step].astype(np.float64).ravel()
        values = values[np.isfinite(values)]
        if values.size and values.min() <= -999:
            values = values[values > values.min()]
        if not values.size:
            return 0.0, 0.0
        between = values[(values > values.min()) & (values < values.max())]
        if between.size and (reach := 8 * np.ptp(between)):
            values = values[(values >= between.min() - reach) & (values <= between.max() + reach)]
        low, high = np.quantile(values, [0.001, 0.999], method="nearest")
        return (float(low), float(high)) if low < high else (float(values.min()), float(values.max()))

    def usual_range(self) -> Range:
        """The scale that a viewer takes for this image alone."""
        if self.white:
            return 0, self.white
        low, high = self.extent
        white = next((white for white in (1, 255, 65535) if high <= white * (1 + _OVERSHOOT)), high)
        return low if low < -_OVERSHOOT * white else 0, white

    def check_visible(self, scale: Range | None, may_be_dark: bool = False) -> None:
        """Refuse to lose the picture to a model's scale or, where the model has none, to the usual one."""
        (low, high), (black, white) = self.extent, scale or self.usual_range()
        held, span = f"its values run from {low:g} to {high:g}", white - black
        brightest = (white - low if self.inverted else high - black) / span
        if scale is None and low < high and brightest < _DIM:
            raise ValueError(
                f"{held} of {white:g}, so it would be nearly black. Fit the model on such images, "
                "save them in 8 bits, or set the model's intensity_range"
            )
        blank = not may_be_dark and low < high and high - black < _BLANK * span
        if scale and (blank or (high > white + span and (self.values > white + span).mean() > 0.5)):
            raise ValueError(f"{held}, but the scale is {black:g} to {white:g}. Save it like the training images")

    def to_eight_bits(self, scale: Range) -> Image.Image:
        """As a grey, RGB or RGBA image. Values past the scale are clipped, and NaN is black."""
        shares = (np.clip(self.values.astype(np.float32), *scale) - scale[0]) / (scale[1] - scale[0])
        pixels = np.nan_to_num(255 * (1 - shares if self.inverted else shares)).round().astype(np.uint8)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if self.alpha is not None:
            image = image.convert("RGB")
            image.putalpha(Image.fromarray(self.alpha))
        return image


def common_range(extents: Mapping[str, Range]) -> Range | None:
    """One scale for deep images, from each one's name and extent.

    It is 0 to 1, or that of 8 to 16 bits, if the values fill a quarter of it, and otherwise their own extent.

    Example:
        >>> common_range({"a.tif": (12, 3000), "b.tif": (80, 3900)})
        (0.0, 4095.0)
    """
    if not extents:
        return None
    low, high = min(low for low, _ in extents.values()), max(high for _, high in extents.values())
    white = next((white for white in (1, *_INTEGER_WHITES) if high <= white * (1 + _OVERSHOOT)), high)
    if low == high:
        low, high = min(low, 0), white
    elif low >= -_OVERSHOOT * white and high - low >= white / 4:
        low, high = 0, white
    tops = {name: (top - low) / (high - low) for name, (bottom, top) in extents.items() if bottom < top}
    if tops and (min(tops.values()) < _BLANK or np.mean([top < _DIM for top in tops.values()]) > 0.1):
        dim, bright = min(tops, key=tops.__getitem__), max(tops, key=tops.__getitem__)
        raise ValueError(
            f"The images are not on one scale: the values of {dim} reach {extents[dim][1]:g}, and those of "
            f"{bright} reach {extents[bright][1]:g}. Save them alike, or give intensity_range as [black, white]."
        )
    return float(low), float(high)


def as_range(values: Sequence[float]) -> Range:
    """A scale that was given by hand."""
    if len(values) != 2 or not -np.inf < values[0] < values[1] < np.inf:
        raise ValueError(f"intensity_range must be [black, white], such as [0, 4095]; got {values}.")
    return float(values[0]), float(values[1])
