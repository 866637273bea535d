"""Keep messages short, however much is wrong."""

from collections.abc import Iterable


def first_few(items: Iterable[str], separator: str = ", ", shown: int = 10) -> str:
    """The first of some names or lines, and how many more there are.

    Example:
        >>> first_few("abcdefghijkl")
        'a, b, c, d, e, f, g, h, i, j, and 2 more'
    """
    items = list(items)
    more = [f"and {len(items) - shown:,} more"] if len(items) > shown else []
    return separator.join(items[:shown] + more)
