"""Compile CPU loops with Numba and share them out over threads."""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import torch


def jit(function: Callable[..., Any]) -> Any:
    """Compile a loop that releases the GIL. Sums may be reordered, but NaN and inf keep their meaning."""
    compiled = numba.njit(nogil=True, fastmath={"reassoc", "nsz", "contract"}, error_model="numpy")(function)
    # Numba has nowhere to keep its cache when the package and the home folder are both read-only.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked loader worker inherits the pool but not its threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix=f"ssnet-{process}")


def parallel_for(loop: Callable[..., None], count: int, *args: Any) -> None:
    """Call ``loop(start, stop, *args)`` on even shares of ``range(count)``, one for each of torch's threads.

    Numba's own ``parallel=True`` is avoided because it kills forked loader workers.
    """
    threads = torch.get_num_threads()
    shares = max(1, min(count, threads))
    edges = [count * i // shares for i in range(shares + 1)]
    pool = _pool(os.getpid(), threads)
    others = [pool.submit(loop, edges[i], edges[i + 1], *args) for i in range(1, shares)]
    loop(edges[0], edges[1], *args)
    for other in others:
        other.result()
