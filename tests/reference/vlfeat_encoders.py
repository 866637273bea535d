"""VLFeat's own Fisher and VLAD encoders, through ctypes."""

import ctypes
import ctypes.util

import numpy as np

LIBRARY = ctypes.util.find_library("vl")
VLAD_UNNORMALIZED = 4
_TYPES = {np.dtype(np.float32): 1, np.dtype(np.float64): 2}


def _encode(name, length, means, *rest, flags=0):
    """Call a function of the form ``f(out, type, means, C, K, ..., flags)``."""
    out = np.zeros(length, means.dtype)
    held = [out, means, *means.shape[::-1], *rest]
    held = [np.ascontiguousarray(a, means.dtype) if isinstance(a, np.ndarray) else a for a in held]
    args = [ctypes.c_void_p(a.ctypes.data) if isinstance(a, np.ndarray) else ctypes.c_ulonglong(a) for a in held]
    getattr(ctypes.CDLL(LIBRARY), name)(args[0], _TYPES[means.dtype], *args[1:], flags)
    return out


def vl_fisher(x, means, variances, priors):
    """``(2 K C,)`` from ``(N, C)`` rows."""
    return _encode("vl_fisher_encode", 2 * means.size, means, variances, priors, x, len(x))


def vl_vlad(x, centers, assignments, flags=0):
    """``(K C,)`` from ``(N, C)`` rows and their ``(N, K)`` assignments."""
    return _encode("vl_vlad_encode", centers.size, centers, x, len(x), assignments, flags=flags)
