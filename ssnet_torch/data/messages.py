"""Keep messages short, however much is wrong."""

from collections.abc import Iterable

_SHOWN = 10


def first_few(items: Iterable[str], separator: str = ", ") -> str:
    """The first ten of some names or lines, and how many more there are.

    Example:
        >>> first_few("abcdefghijkl")
        'a, b, c, d, e, f, g, h, i, j, and 2 more'
    """
    items = list(items)
    more = [f"and {len(items) - _SHOWN:,} more"] if len(items) > _SHOWN else []
    return separator.join(items[:_SHOWN] + more)
