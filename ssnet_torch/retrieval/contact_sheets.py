"""A contact sheet of search results."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageDraw, ImageFont

from ssnet_torch.data.images import UnreadableImage, as_image
from ssnet_torch.plots.text import fonts_for, shortened
from ssnet_torch.retrieval.index import Match
from ssnet_torch.runtime.files import atomic_path

logger = logging.getLogger(__name__)

SIGNATURE = "ssnet_torch contact sheet"
MAX_QUERIES, MAX_MATCHES = 100, 20
_SIDE, _GAP, _LINE, _CAPTION = 144, 6, 13, 46


def contact_sheet(
    results: Iterable[tuple[Any, Sequence[Match]]], intensity_range: Sequence[float] | None = None
) -> Image.Image:
    """A row for each query, which is a path or an image: itself on grey, and then its matches with their distances.

    The first 100 queries and 20 matches are drawn. A file that can no longer be read leaves a gap over its name.
    ``intensity_range`` is black and white for images of more than 8 bits, as the index's model has them.

    Example:
        >>> black = Image.new("RGB", (40, 30))
        >>> contact_sheet([(black, [Match(Path("cats/1.jpg"), 0.2), Match(Path("cats/2.jpg"), 0.4)])]).size
        (468, 196)
    """
    if not (rows := list(results)):
        raise ValueError("There are no queries to draw.")
    longest = max((len(matches) for _, matches in rows), default=0)
    if len(rows) > MAX_QUERIES or longest > MAX_MATCHES:
        logger.warning("The sheet shows only the first %d queries and %d matches.", MAX_QUERIES, MAX_MATCHES)
    rows, width, height = rows[:MAX_QUERIES], _SIDE + 2 * _GAP, _SIDE + _GAP + _CAPTION
    sheet = Image.new("RGB", (width * (1 + min(longest, MAX_MATCHES)), height * len(rows)), "white")
    sheet.paste("gainsboro", (0, 0, width, sheet.height))
    for row, (query, matches) in enumerate(rows):
        tiles = [(query, "Query"), *((path, f"{distance:.3f}") for path, distance in matches[:MAX_MATCHES])]
        for column, (image, caption) in enumerate(tiles):
            _draw(sheet, column * width + _GAP, row * height + _GAP, image, caption, intensity_range)
    return sheet


def save_sheet(sheet: Image.Image, path: Path) -> None:
    """Write a sheet with ``SIGNATURE`` in its EXIF data, by which a later run knows that it may replace the file."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SIGNATURE
    with atomic_path(path) as partial:
        sheet.save(partial, None if path.suffix else "PNG", exif=exif)


def _draw(sheet: Image.Image, left: int, top: int, image: Any, caption: str, scale: Sequence[float] | None) -> None:
    names = Path(image).parts[-2:] if isinstance(image, str | os.PathLike) else ()
    for line, text in enumerate((caption, *names)):
        _write(sheet, left + _SIDE // 2, top + _SIDE + 2 + line * _LINE, text, "dimgray" if line else "black")
    try:
        pixels = as_image(image, intensity_range=scale).cpu()
    except UnreadableImage:
        return
    pixels = (pixels.clamp(0, 1) * 255).byte() if pixels.is_floating_point() else pixels
    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    picture.thumbnail((_SIDE, _SIDE))
    sheet.paste(picture, (left + (_SIDE - picture.width) // 2, top + (_SIDE - picture.height) // 2))


def _write(sheet: Image.Image, centre: int, top: int, text: str, color: str) -> None:
    """One line, no wider than a tile."""
    font = ImageFont.truetype(fonts_for(text)[-1].fname, 11)
    fitting = next(short for length in range(32, 1, -1) if font.getlength(short := shortened(text, length)) <= _SIDE)
    ImageDraw.Draw(sheet).text((centre, top), fitting, color, font, anchor="ma")
