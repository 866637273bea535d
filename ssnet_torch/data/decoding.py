"""Decode files with Pillow, and recover what it would drop: the low bits of colour, and uncommon TIFFs."""

import contextlib
import io
import os
import re
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ssnet_torch.data.intensity import DeepImage

Tag = ExifTags.Base
File = str | os.PathLike[str] | IO[bytes]

_PNG = b"\x89PNG\r\n\x1a\n"
_TIFFS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Pillow keeps the high byte of 16-bit colour. Told that the bytes are in the other order, it gives the low one.
_LOW_BYTES = {"LA;16B": "ARGB"} | {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in ("BL", "LB", "NB")
}


class Picture(NamedTuple):
    """A deep image or one of mode L, RGB or RGBA, as it is stored, and its EXIF orientation."""

    image: Image.Image | DeepImage
    orientation: int = 1


def decode(path: File, least_size: Callable[[int, int], tuple[int, int]] | None = None) -> Picture:
    """A file's first picture. A JPEG is decoded as small as ``least_size`` of its width and height allows."""
    try:
        return _decode(path, least_size)
    except (UnidentifiedImageError, ValueError, SyntaxError):
        with Path(path).open("rb") if isinstance(path, str | os.PathLike) else contextlib.nullcontext(path) as file:
            file.seek(0)
            start = file.read(len(_PNG))
            if start == _PNG:
                return _decode(io.BytesIO(_PNG + _needed_chunks(file.read())), least_size)
        if start.startswith(_TIFFS):
            return _decode_tiff(path)
        raise


def _open(path: File) -> Image.Image:
    Image.init()
    # Pillow would hand PostScript to Ghostscript, which runs it as a program.
    return Image.open(path, formats=[name for name in Image.ID if name != "EPS"])


def _decode(path: File, least_size: Callable[[int, int], tuple[int, int]] | None) -> Picture:
    with _open(path) as image:
        tags = getattr(image, "tag_v2", {})
        in_planes = tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.SamplesPerPixel, 1) > 1
        if in_planes and (tags.get(Tag.BitsPerSample, (1,))[0] > 8 or len(image.getbands()) == 1):
            return _decode_tiff(path)
        if least_size:
            image.draft(None, least_size(*image.size))
        tiles = list(getattr(image, "tile", None) or [])
        layout = _raw_mode(tiles[0]) if tiles else None
        if layout not in _LOW_BYTES:
            return from_pillow(image)
        high, orientation = np.asarray(image), _orientation(image)
    with _open(path) as again:
        swapped = (_LOW_BYTES[layout] if isinstance(t.args, str) else (_LOW_BYTES[layout], *t.args[1:]) for t in tiles)
        again.tile = [tile._replace(args=args) for tile, args in zip(tiles, swapped, strict=True)]  # type: ignore[attr-defined]
        values = (high.astype(np.uint16) << 8 | np.asarray(again))[..., : 1 if layout == "LA;16B" else 3]
    alpha = high[..., 3] if image.mode == "RGBA" and (not tags or is_alpha(high[..., 3])) else _keyed(image, values)
    return Picture(DeepImage(values, alpha, 65535), orientation)


def from_pillow(image: Image.Image) -> Picture:
    """The picture in a PIL image of any mode."""
    # Loading turns a TIFF upright and drops its tag, so it must come before the tag is read.
    image.load()
    tags, orientation = getattr(image, "tag_v2", {}), _orientation(image)
    if image.mode[0] in "IF":
        values, bits = np.asarray(image)[..., None], tags.get(Tag.BitsPerSample, (16,))[0]
        declared = image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I")
        inverted = tags.get(Tag.PhotometricInterpretation) == 0
        return Picture(
            DeepImage(values, _keyed(image, values), 2**bits - 1 if declared else None, inverted), orientation
        )
    transparent = image.has_transparency_data
    # Colours that are marked as multiplied by the band leave no doubt.
    if tags and image.mode in ("RGBA", "LA") and 1 not in tags.get(Tag.ExtraSamples, ()):
        transparent = is_alpha(np.asarray(image.getchannel("A")))
    mode = "RGBA" if transparent else "L" if image.mode in ("1", "L") else "RGB"
    return Picture(image if image.mode == mode else image.convert(mode), orientation)


def from_samples(values: np.ndarray, inverted: bool = False) -> Picture:
    """The picture in ``(H, W, C)`` samples: grey or RGB, and perhaps one more band, which may be transparency."""
    colours, white = values[..., : 3 if values.shape[2] > 2 else 1], {"u1": 255, "u2": 65535}.get(values.dtype.str[1:])
    alpha = None
    if white and values.shape[2] in (2, 4):
        band = (values[..., -1] // (white // 255)).astype(np.uint8)
        alpha = band if is_alpha(band) else None
    image = DeepImage(colours, alpha, white, inverted)
    return Picture(image.to_eight_bits((0, 255)) if white == 255 else image)


def is_alpha(band: np.ndarray) -> bool:
    """Whether a uint8 band is transparency: opaque somewhere, and mostly opaque or clear.

    TIFF writers label any further band as alpha, infrared too, and arrays have no labels.
    """
    opaque = np.count_nonzero(band == 255)
    return bool(opaque and opaque + np.count_nonzero(band == 0) > band.size / 2)


def _raw_mode(tile: tuple) -> str | None:
    first = tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3]
    return first if isinstance(first, str) else None


def _keyed(image: Image.Image, values: np.ndarray) -> np.ndarray | None:
    """The alpha of a PNG that names one value as transparent."""
    key = image.info.get("transparency")
    return None if key is None else (values != key).any(2) * np.uint8(255)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(Tag.Orientation, 1))
    # Damaged EXIF raises all kinds of errors, and viewers show the picture regardless.
    except Exception:
        return 1


def _needed_chunks(chunks: bytes) -> bytes:
    """A PNG's chunks without its profile, its text, and damaged EXIF, for any of which Pillow may refuse it."""
    kept, start = [], 0
    while start + 8 <= len(chunks):
        length, kind = struct.unpack_from(">I4s", chunks, start)
        chunk, start = chunks[start : start + length + 12], start + length + 12
        sound_exif = kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if sound_exif or re.match(b"[A-Z]|tRNS", kind):
            kept.append(chunk)
    return b"".join(kept)


def _decode_tiff(path: File) -> Picture:
    """Colour in floats, signed integers or separate planes, as scientific programs write it."""
    import tifffile

    if not isinstance(path, str | os.PathLike):
        path.seek(0)
    with tifffile.TiffFile(path) as file:  # type: ignore[arg-type]
        if not file.pages:
            raise ValueError("the TIFF is damaged or has no picture")
        page = file.pages.first
        if page.imagewidth * page.imagelength * page.imagedepth > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
            raise Image.DecompressionBombError
        bands, inverted = page.samplesperpixel, page.photometric == 0
        if page.photometric > 2 or bands > (4 if page.photometric == 2 else 3):
            raise ValueError(f"its {bands} bands are not marked as grey or RGB; save the one or three that matter")
        planes = page.asarray(squeeze=False)[:, 0]
        values = np.concatenate(list(planes), axis=2)
        return from_samples(values, inverted)._replace(orientation=int(page.tags.valueof(Tag.Orientation.value, 1)))
