"""Class and file names in pictures: of any length, and in any script."""

import functools
from typing import Any

from matplotlib import font_manager
from matplotlib.font_manager import FontEntry

_USUAL = "DejaVu Sans"


def shortened(name: str, length: int = 32) -> str:
    """A name with its middle cut out if it is long, and with escapes for the characters that no installed font has.

    Example:
        >>> shortened("a rather long name", 11)
        'a rat… name'
    """
    name = "".join(letter if _font_with(letter) else ascii(letter)[1:-1] for letter in name)
    return name if len(name) <= length else f"{name[: (length - 1) // 2]}…{name[-(length // 2) :]}"


def fonts_for(text: str) -> list[FontEntry]:
    """matplotlib's own font, and then the installed ones that the rest of the text needs."""
    return list({font.name: font for font in map(_font_with, f" {text}") if font}.values())


def plain_text_options(text: str) -> dict[str, Any]:
    """The options under which matplotlib draws text as it is, without taking ``$`` for mathematics."""
    return {"parse_math": False, "fontfamily": [font.name for font in fonts_for(text)]}


@functools.cache
def _font_with(letter: str) -> FontEntry | None:
    # Last Resort has every character, as a box.
    fonts = [font for font in font_manager.fontManager.ttflist if "LastResort" not in font.name.replace(" ", "")]
    fonts.sort(key=lambda font: (font.name != _USUAL, font.style != "normal", font.weight != 400, font.name))
    return next((font for font in fonts if ord(letter) in _characters(font.fname)), None)


@functools.cache
def _characters(file: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(file).get_charmap())
