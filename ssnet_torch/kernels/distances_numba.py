"""Squared distances from a few queries to many rows, in one pass over the rows."""

import numpy as np
from torch import Tensor
from torch.profiler import record_function

from ssnet_torch.kernels.threads import jit, parallel_for


@jit
def _measure(start: int, stop: int, queries: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    # Four rows share each load of a query. They lie far apart, so that each is part of one long, steady read.
    gap, last = (stop - start + 3) // 4, stop - 1
    for j0 in range(start, start + gap):
        j1, j2, j3 = min(j0 + gap, last), min(j0 + 2 * gap, last), min(j0 + 3 * gap, last)
        for i in range(len(queries)):
            s0 = s1 = s2 = s3 = out.dtype.type(0)
            for f in range(rows.shape[1]):
                x = queries[i, f]
                s0, s1 = s0 + (x - rows[j0, f]) ** 2, s1 + (x - rows[j1, f]) ** 2
                s2, s3 = s2 + (x - rows[j2, f]) ** 2, s3 + (x - rows[j3, f]) ** 2
            out[i, j0], out[i, j1], out[i, j2], out[i, j3] = s0, s1, s2, s3


def squared_distances(queries: Tensor, rows: Tensor) -> Tensor:
    """``(Q, n)``, from ``(Q, F)`` and ``(n, F)`` on the CPU, both float32 or both float64."""
    out = rows.new_empty(len(queries), len(rows))
    with record_function("ssnet_torch::squared_distances"):
        parallel_for(_measure, len(rows), queries, rows, out)
    return out
