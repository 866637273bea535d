"""The one reader of images."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from ssnet_torch.data.threads import read_all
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


def read_image(path: str | os.PathLike[str], max_side: int = MAX_SIDE, *, needed_side: int | None = None) -> Tensor:
    """The picture that a viewer shows, as ``(3, H, W)`` uint8, shrunk so that no side is over ``max_side``.

    A file of over twice ``PIL.Image.MAX_IMAGE_PIXELS``, which makes 179 megapixels, is refused from its header.

    Args:
        needed_side: The size that a model will resize it to. A much larger picture is then read smaller, and faster.

    Raises:
        UnreadableImage: The file is missing, damaged, too large or not an image.

    Example:
        >>> from ssnet_torch.data import sample_folder
        >>> read_image(sample_folder() / "coffee" / "00.png").shape
        torch.Size([3, 134, 150])
    """
    try:
        return _decode(path, max_side, needed_side)
    # Pillow's decoders raise all kinds of errors on damaged files.
    except Exception as error:
        raise UnreadableImage(f"Cannot read {path}: {_cause(path, error)}.") from error


def find_unreadable(paths: Iterable[str | os.PathLike[str]]) -> dict[Any, str]:
    """The cause for each of the paths that :func:`read_image` would refuse.

    Every file is decoded to its end, since a header does not show that half is missing; JPEGs at an eighth of the size.

    Example:
        >>> find_unreadable(["lost.jpg"])
        {'lost.jpg': 'No such file or directory'}
    """

    def check(path: str | os.PathLike[str]) -> str | None:
        try:
            _decode(path, max_side=8)
        except Exception as error:
            return _cause(path, error)
        return None

    paths = list(paths)
    causes = read_all(check, paths)
    return {path: cause for path, cause in zip(paths, causes, strict=True) if cause}


def none_readable(failures: Iterable[str]) -> UnreadableImage:
    """The error for work that was left with no image, from the message for each file."""
    return UnreadableImage("\n".join(["None of the images can be read:", *failures]))


def as_image(image: Any) -> Tensor:
    """A path, PIL image, ``(H, W, C)`` or ``(H, W)`` array, or ``(C, H, W)`` tensor, as ``(3, H, W)`` uint8 or float.

    Example:
        >>> as_image(np.zeros((5, 7), dtype=np.uint8)).shape
        torch.Size([3, 5, 7])
    """
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        return _as_shown(image, MAX_SIDE)
    if not isinstance(image, Tensor | np.ndarray):
        raise ValueError(f"Expected a path, a PIL image, an array or a tensor, got {type(image).__name__}.")
    pixels = _channels_first(image)
    check_range(pixels)
    if pixels.dtype in (torch.bool, torch.uint16):
        pixels = pixels.float() / (1 if pixels.dtype == torch.bool else 65535)
    elif not pixels.is_floating_point() and pixels.dtype != torch.uint8:
        if pixels.min() < 0 or pixels.max() > 255:
            raise ValueError(f"An image of {pixels.dtype} must hold 0 to 255: convert it to floats in [0, 1].")
        pixels = pixels.byte()
    if len(pixels) in (2, 4):
        pixels = (pixels.clamp(0, 1) * 255).round().byte() if pixels.is_floating_point() else pixels
        return _as_shown(Image.fromarray(pixels.permute(1, 2, 0).numpy(force=True)), MAX_SIDE)
    return pixels.expand(3, -1, -1).contiguous()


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


def _decode(path: str | os.PathLike[str], max_side: int, needed_side: int | None = None) -> Tensor:
    Image.init()
    # Pillow would hand PostScript to Ghostscript, which runs it as a program.
    with Image.open(path, formats=[name for name in Image.ID if name != "EPS"]) as image:
        enough = round(needed_side * _MARGIN) if needed_side else max(image.size)
        image.draft(None, [min(side, enough) for side in own_size(image.height, image.width, max_side)[::-1]])
        return _as_shown(image, max_side, enough)


def _as_shown(image: Image.Image, max_side: int, enough: int | None = None) -> Tensor:
    # Loading turns a TIFF upright and drops its tag, so it must come before the tag is read.
    image.load()
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode[0] in "IF":
        image = _to_eight_bits(image)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if enough and min(image.size) >= 2 * enough:
        image = image.reduce(min(image.size) // enough)
    if max(image.size) > max_side:
        size = own_size(image.height, image.width, max_side)[::-1]
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    if mode == "RGBA":
        image = _on_a_ground(image)
    if turn is not None:
        image = image.transpose(turn)
    # Pillow picks out whole planes several times faster than torch would transpose the pixels.
    planes = [image.tobytes()] * 3 if image.mode == "L" else [image.tobytes("raw", band) for band in "RGB"]
    return torch.from_numpy(np.stack([np.frombuffer(plane, np.uint8).reshape(image.size[::-1]) for plane in planes]))


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey, which Pillow's own conversion clips to white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        grey = values >> (bits - 8)
    else:
        # Floats and 32-bit integers declare no range, so take the first usual one that holds them.
        finite = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
        low, high = min(float(finite.min()), 0), float(finite.max())
        white = next(white for white in (1, 255, 65535, high) if high <= white)
        grey = ((finite - low) * (255 / (white - low))).round()
    result = Image.fromarray(grey.astype(np.uint8))
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result


def _on_a_ground(image: Image.Image) -> Image.Image:
    """Lay an RGBA image on white, or on black if the drawing is so pale that it would vanish."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < 224:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


def _cause(path: str | os.PathLike[str], error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        return f"it is over the limit of {limit:,} pixels; shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS"
    if isinstance(error, UnidentifiedImageError):
        return "it is not in an image format that Pillow reads" if Path(path).stat().st_size else "the file is empty"
    return getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__
