"""Compile CPU loops with Numba and share them out over threads."""

import contextlib
import ctypes
import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import torch

from ssnet_torch.kernels import PROCESS

# Looked up through torch's own library, this belongs to the OpenMP runtime that torch uses, if it uses one.
_OPENMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def jit(function: Callable[..., Any], **options: bool) -> Any:
    """Compile a loop that releases the GIL. Sums may be reordered, but NaN and inf keep their meaning."""
    fastmath = {"reassoc", "nsz", "contract"}
    compiled = numba.njit(nogil=True, fastmath=fastmath, error_model="numpy", **options)(function)
    # Numba has nowhere to keep its cache when the package and the home folder are both read-only.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def inlined(function: Callable[..., Any]) -> Any:
    """:func:`jit` for a step that is taken for each row, where a call would cost as much as the step."""
    return jit(function, forceinline=True)


@inlined
def finite(x: float) -> bool:
    """Numba's ``np.isfinite`` looks at ``x - x``, which the compiler may make zero where sums can be reordered."""
    return abs(x) < math.inf


def arrays(*values: Any) -> tuple[Any, ...]:
    """The values, with tensors as contiguous arrays."""
    return tuple([x.detach().resolve_neg().contiguous().numpy() if isinstance(x, torch.Tensor) else x for x in values])


def parallel_for(loop: Callable[..., None], count: int, *args: Any) -> None:
    """Call ``loop(start, stop, *args)`` on even shares of ``range(count)``, one for each of torch's threads.

    The loop gets tensors as contiguous arrays, so those that it writes to must be contiguous already.

    Those very threads do the work: they spin for milliseconds after each torch operation, and would take the cores
    from any others. Numba's own ``parallel=True`` is avoided because it kills forked loader workers.
    """
    args = arrays(*args)
    threads = torch.get_num_threads()
    shares = min(count, threads)
    if shares <= 1:
        return loop(0, count, *args)
    spans, errors = itertools.pairwise([count * i // shares for i in range(shares + 1)]), []

    def work(_: Any) -> None:
        try:
            for start, stop in spans:
                loop(start, stop, *args)
        except BaseException as error:  # It cannot cross the C call.
            errors.append(error)

    # A forked process inherits the runtime but not its threads, and would wait for them for ever.
    if _OPENMP_PARALLEL is None or os.getpid() != PROCESS:
        with ThreadPoolExecutor(shares) as pool:
            pool.map(work, range(shares))
    else:
        # The whole team is asked for, since the runtime ends the threads that a smaller one leaves out.
        _OPENMP_PARALLEL(_TASK(work), None, threads, 0)
    if errors:
        raise errors[0]
