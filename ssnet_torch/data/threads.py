"""Read files on threads that run ahead of whoever uses them. Pillow releases the GIL while it decodes."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

# Each thread may hold one whole decoded image.
_MAX_THREADS = 8
_BATCHES_AHEAD = 2

T = TypeVar("T")


def read_ahead(read: Callable[[Any], T], batches: Iterable[Iterable[Any]]) -> Iterator[list[T]]:
    """``read`` of each item, batch by batch and in order. While one batch is in use, the next two are being read."""
    pool = ThreadPoolExecutor(1 if get_worker_info() else min(os.cpu_count() or 1, _MAX_THREADS))
    pending: collections.deque[list[Future[T]]] = collections.deque()
    try:
        for batch in batches:
            pending.append([pool.submit(read, item) for item in batch])
            if len(pending) > _BATCHES_AHEAD:
                yield [future.result() for future in pending.popleft()]
        while pending:
            yield [future.result() for future in pending.popleft()]
    finally:
        # The garbage collector may close this generator on one of the pool's threads, which cannot wait for itself.
        pool.shutdown(wait=False, cancel_futures=True)


def read_all(read: Callable[[Any], T], items: list[Any], threads: bool = True) -> list[T]:
    """``read`` of each item, on threads or else on the caller's."""
    if not threads:
        return [read(item) for item in items]
    batches = (items[start : start + 64] for start in range(0, len(items), 64))
    return [result for batch in read_ahead(read, batches) for result in batch]
