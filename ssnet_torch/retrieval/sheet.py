"""A contact sheet of search results."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from ssnet_torch.data.images import UnreadableImage, as_image
from ssnet_torch.retrieval.index import Match

logger = logging.getLogger(__name__)

MAX_QUERIES, MAX_MATCHES = 100, 20
_SIDE, _GAP, _CAPTION = 144, 6, 30


def contact_sheet(results: Iterable[tuple[Any, Sequence[Match]]]) -> Image.Image:
    """A row for each query, which is a path or an image: itself on grey, and then its matches with their distances.

    The first 100 queries and 20 matches are drawn. A file that can no longer be read leaves a gap over its name.
    """
    rows = list(results)
    longest = max((len(matches) for _, matches in rows), default=0)
    if len(rows) > MAX_QUERIES or longest > MAX_MATCHES:
        logger.warning("The sheet shows only the first %d queries and %d matches.", MAX_QUERIES, MAX_MATCHES)
    rows, width, height = rows[:MAX_QUERIES], _SIDE + 2 * _GAP, _SIDE + _GAP + _CAPTION
    sheet = Image.new("RGB", (width * (1 + min(longest, MAX_MATCHES)), height * len(rows)), "white")
    sheet.paste("gainsboro", (0, 0, width, sheet.height))
    for row, (query, matches) in enumerate(rows):
        tiles = [(query, "Query"), *((path, f"{distance:.3f}") for path, distance in matches[:MAX_MATCHES])]
        for column, (image, caption) in enumerate(tiles):
            _draw(sheet, column * width + _GAP, row * height + _GAP, image, caption)
    return sheet


def _draw(sheet: Image.Image, left: int, top: int, image: Any, caption: str) -> None:
    name = "/".join(Path(image).parts[-2:])[-24:] if isinstance(image, str | os.PathLike) else ""
    ImageDraw.Draw(sheet).text((left, top + _SIDE + 1), f"{caption}\n{name}", fill="black", spacing=1)
    try:
        pixels = as_image(image).cpu()
    except UnreadableImage:
        return
    pixels = (pixels.clamp(0, 1) * 255).byte() if pixels.is_floating_point() else pixels
    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    picture.thumbnail((_SIDE, _SIDE))
    sheet.paste(picture, (left + (_SIDE - picture.width) // 2, top + (_SIDE - picture.height) // 2))
