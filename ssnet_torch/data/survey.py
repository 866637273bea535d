"""Look at each image once before long work: whether it can be read, whether it is a copy, and what values it holds."""

import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from ssnet_torch.data.images import cause_of, open_picture
from ssnet_torch.data.intensity import DeepImage, Range
from ssnet_torch.data.threads import read_all

_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
# Any marker but those that compressed pixels may hold.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")


class Facts(NamedTuple):
    """What a look at one image found.

    Attributes:
        digest: 63 bits of a hash of its pixels, which its name and metadata do not change. 0 if it is unreadable.
        extent: Its lowest and highest values, if it has more than 8 bits.
        failure: Why it cannot be read.
    """

    digest: int = 0
    extent: Range | None = None
    failure: str | None = None


def look_at(source: Any) -> Facts:
    """The facts of a path, or of anything else that ``as_image`` takes."""
    try:
        if (digest := _sound_jpeg(source)) is not None:
            return Facts(digest)
        picture = open_picture(source)
    except OSError as error:
        return Facts(failure=cause_of(source, error))
    if isinstance(picture, Tensor):
        pixels = (picture.float() if picture.is_floating_point() else picture).numpy(force=True)
        return Facts(_digest(pixels.shape, pixels.data))
    if isinstance(picture.image, DeepImage):
        values = np.ascontiguousarray(picture.image.values)
        return Facts(_digest(values.shape, values.data), picture.image.extent)
    return Facts(_digest(picture.image.size, picture.image.tobytes()))


def find_unreadable(paths: Iterable[str | os.PathLike[str]]) -> dict[Any, str]:
    """The cause for each of the paths that :func:`read_image` would refuse.

    Every file is read to its end, since a header does not show that half is missing.

    Example:
        >>> find_unreadable(["lost.jpg"])
        {'lost.jpg': 'No such file or directory'}
    """
    paths = list(paths)
    return {path: facts.failure for path, facts in zip(paths, read_all(look_at, paths), strict=True) if facts.failure}


def _sound_jpeg(source: Any) -> int | None:
    """The digest of a JPEG that is known to be readable without decoding it all; None for anything else.

    The decoder accepts any compressed pixels. So if the header works and the next marker is the end, the file does.
    """
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            source = file.read() if file.peek(3).startswith(_JPEG_START) else None
    if not isinstance(source, bytes) or not source.startswith(_JPEG_START):
        return None
    # A failure here is found again, and named, by decoding the whole file.
    with contextlib.suppress(Exception):
        stream = io.BytesIO(source)
        header, start = JpegImageFile(stream), stream.tell()
        marker = _JPEG_MARKER.search(source, start)
        plain = marker is not None and marker[0] == _JPEG_END
        open_picture(source[:start] + _JPEG_END if plain else source, lambda *_: (1, 1))
        return _digest((header.size, header.quantization), memoryview(source)[start:])
    return None


def _digest(shape: Any, content: Any) -> int:
    digest = hashlib.sha256(repr(shape).encode())
    digest.update(content)
    return int.from_bytes(digest.digest()[:8]) >> 1
