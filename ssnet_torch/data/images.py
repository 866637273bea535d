"""The one reader of images."""

import contextlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from ssnet_torch.data.decoding import Picture, decode, from_pillow, from_samples
from ssnet_torch.data.intensity import DeepImage, Range, as_range
from ssnet_torch.data.messages import first_few
from ssnet_torch.functional.features.images import check_range, own_size

MAX_SIDE = 2048
# Shrinking by a whole factor filters crudely, so it stops this far above a model's size and leaves it the last step.
_MARGIN = 1.5

# ImageOps.exif_transpose would have to run at full size, since converting an image can drop its tag.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(OSError):
    """A file that cannot be read as an image. The message names the file and the cause."""


def read_image(
    path: str | os.PathLike[str],
    max_side: int = MAX_SIDE,
    *,
    needed_side: int | None = None,
    intensity_range: Sequence[float] | None = None,
) -> Tensor:
    """The picture that a viewer shows, as ``(3, H, W)`` uint8, shrunk so that no side is over ``max_side``.

    A file of over twice ``PIL.Image.MAX_IMAGE_PIXELS``, which makes 179 megapixels, is refused from its header.

    Args:
        needed_side: The size that a model will resize it to. A much larger picture is then read smaller, and faster.
        intensity_range: The values that are black and white in an image of more than 8 bits, such as a model's
            ``intensity_range``. By default, those of its format.

    Raises:
        UnreadableImage: The file is missing, damaged, too large or not an image.

    Example:
        >>> from ssnet_torch.data import sample_folder
        >>> read_image(sample_folder() / "coffee" / "00.png").shape
        torch.Size([3, 134, 150])
    """
    return read(Path(path), _given(intensity_range), needed_side, max_side)


def as_image(image: Any, *, intensity_range: Sequence[float] | None = None) -> Tensor:
    """A path, PIL image, ``(H, W, C)`` or ``(H, W)`` array, or ``(C, H, W)`` tensor, as ``(3, H, W)`` uint8 or float.

    Example:
        >>> as_image(np.zeros((5, 7), dtype=np.uint8)).shape
        torch.Size([3, 5, 7])
    """
    return read(image, _given(intensity_range))


def _given(intensity_range: Sequence[float] | None) -> Callable[[DeepImage], Range]:
    return lambda image: image.usual_range() if intensity_range is None else as_range(intensity_range)


def is_file(source: Any) -> bool:
    """Whether an image is given by its path or by a file's bytes."""
    return isinstance(source, str | os.PathLike | bytes)


def read(
    source: Any, scale: Callable[[DeepImage], Range], needed_side: int | None = None, max_side: int = MAX_SIDE
) -> Tensor:
    """Any image as ``(3, H, W)``. ``scale`` is asked only about one of more than 8 bits."""
    enough = round(needed_side * _MARGIN) if needed_side else max_side

    def least_size(width: int, height: int) -> tuple[int, int]:
        height, width = own_size(height, width, max_side)
        return min(width, enough), min(height, enough)

    picture = open_picture(source, least_size)
    if isinstance(picture, Tensor):
        return picture
    image = picture.image
    if isinstance(image, DeepImage):
        with _naming(source):
            image = image.to_eight_bits(scale(image))
    if needed_side and is_file(source) and min(image.size) >= 2 * enough:
        image = image.reduce(min(image.size) // enough)
    if max(image.size) > max_side:
        size = own_size(image.height, image.width, max_side)[::-1]
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    if image.mode == "RGBA":
        image = _on_a_ground(image)
    if picture.orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[picture.orientation])
    # Pillow picks out whole planes several times faster than torch would transpose the pixels.
    planes = [image.tobytes()] * 3 if image.mode == "L" else [image.tobytes("raw", band) for band in "RGB"]
    return torch.from_numpy(np.stack([np.frombuffer(plane, np.uint8).reshape(image.size[::-1]) for plane in planes]))


def open_picture(source: Any, least_size: Callable[[int, int], tuple[int, int]] | None = None) -> Picture | Tensor:
    """Any image, decoded but not yet scaled or turned. Arrays that need neither come as ``(3, H, W)``."""
    if is_file(source):
        with _naming(source):
            return decode(io.BytesIO(source) if isinstance(source, bytes) else source, least_size)
    if isinstance(source, Image.Image):
        return from_pillow(source)
    if not isinstance(source, Tensor | np.ndarray):
        raise ValueError(f"Expected a path, a PIL image, an array or a tensor, got {type(source).__name__}.")
    pixels = _channels_first(source)
    check_range(pixels)
    if pixels.dtype == torch.bool:
        pixels = pixels.float()
    elif not pixels.is_floating_point() and pixels.dtype not in (torch.uint8, torch.uint16):
        if pixels.min() < 0 or pixels.max() > 255:
            raise ValueError(f"An image of {pixels.dtype} must hold 0 to 255: convert it to uint16, or to [0, 1].")
        pixels = pixels.byte()
    if len(pixels) in (1, 3) and pixels.dtype != torch.uint16:
        return pixels.expand(3, -1, -1).contiguous()
    pixels = (pixels.clamp(0, 1) * 255).round().byte() if pixels.is_floating_point() else pixels
    return from_samples(pixels.permute(1, 2, 0).numpy(force=True))


def none_readable(failures: Iterable[str]) -> UnreadableImage:
    """The error for work that was left with no image, from the message for each file."""
    return UnreadableImage("None of the images can be read:\n" + first_few(failures, "\n"))


def cause_of(source: Any, error: BaseException) -> str:
    """Why an image cannot be read, in a few words."""
    if isinstance(error, UnreadableImage) and error.__cause__:
        error = error.__cause__
    if isinstance(error, Image.DecompressionBombError):
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        return f"it is over the limit of {limit:,} pixels; shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS"
    if isinstance(source, str | os.PathLike) and isinstance(error, UnidentifiedImageError):
        return "it is not in an image format that Pillow reads" if Path(source).stat().st_size else "the file is empty"
    return getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__


@contextlib.contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    # Pillow's decoders raise all kinds of errors on damaged files.
    except Exception as error:
        name = source if isinstance(source, str | os.PathLike) else "an image"
        raise UnreadableImage(f"Cannot read {name}: {cause_of(source, error)}.") from error


def _channels_first(image: Tensor | np.ndarray) -> Tensor:
    if isinstance(image, Tensor):
        pixels, axes = image, (0, 2)
    else:
        dtype = np.float32 if image.dtype.kind == "f" else image.dtype.newbyteorder("=")
        pixels, axes = torch.from_numpy(np.array(image, dtype=dtype, order="C")), (2, 0)
    if pixels.ndim == 2 and pixels.numel():
        return pixels[None]
    for axis in axes:
        if pixels.ndim == 3 and pixels.numel() and pixels.shape[axis] <= 4:
            return pixels.movedim(axis, 0)
    raise ValueError(f"Expected one image of 1 to 4 channels, got the shape {tuple(pixels.shape)}.")


def _on_a_ground(image: Image.Image) -> Image.Image:
    """Lay an RGBA image on white, or on black if the drawing is so pale that it would vanish."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < 224:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
