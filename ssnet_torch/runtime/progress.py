"""Progress bars."""

import contextlib
import contextvars
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm

from ssnet_torch.runtime.ranks import rank_and_size

_HEADING = contextvars.ContextVar("heading", default="")


def show_progress(items: Iterable[Any] | None, title: str, wanted: bool, **counts: Any) -> tqdm:
    """A progress bar on the first rank, which appears only in a terminal or notebook, and if the work takes a while."""
    hidden = None if wanted and rank_and_size()[0] == 0 else True
    if items is not None:
        # tqdm.auto starts an iterable once when it is made and once when it is read. A chain starts it once, when read.
        items, counts = itertools.chain(items), {"total": operator.length_hint(items) or None} | counts
    return tqdm(items, _HEADING.get() + title, leave=False, delay=0.5, mininterval=0.5, disable=hidden, **counts)


@contextlib.contextmanager
def progress_heading(heading: str) -> Iterator[None]:
    """Start the title of each bar with the larger work that it is part of, which so needs no bar of its own."""
    token = _HEADING.set(f"{heading}: ")
    try:
        yield
    finally:
        _HEADING.reset(token)
