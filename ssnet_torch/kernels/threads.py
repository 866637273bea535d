"""Compile CPU loops with Numba and share them out over threads."""

import contextlib
import ctypes
import functools
import hashlib
import inspect
import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import torch

from ssnet_torch.kernels import PROCESS

# Looked up through torch's own library, this belongs to the OpenMP runtime that torch uses, if it uses one.
_OPENMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _source_digest(folder: Path) -> str:
    paths = sorted([*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def jit(function: Callable[..., Any]) -> Any:
    """Compile a loop that releases the GIL. Sums may be reordered, but NaN and inf keep their meaning."""
    # Numba's cache notices an edit only to the loop's own file. It is keyed by name, so the name gets a digest of the
    # files that helpers and constants may come from: those of the loop's folder, and of this one.
    function.__qualname__ += "_" + _source_digest(Path(inspect.getfile(function)).parent)
    compiled = numba.njit(nogil=True, fastmath={"reassoc", "nsz", "contract"}, error_model="numpy")(function)
    # Numba has nowhere to keep its cache when the package and the home folder are both read-only.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


@jit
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
