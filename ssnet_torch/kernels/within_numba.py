"""The loop of :mod:`ssnet_torch.kernels.within`."""

import numpy as np

from ssnet_torch.kernels.scores_numba import BLOCK, best_score, pack, score_next
from ssnet_torch.kernels.threads import finite, jit
from ssnet_torch.kernels.vectors_numba import aligned_zeros


@jit
def screen(
    start: int,
    stop: int,
    x: np.ndarray,
    center: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    share: float,
    out: np.ndarray,
) -> None:
    """Mark the rows whose best score reaches a ``share`` of their squared distance from the centre."""
    panels = pack(weight, bias)
    rows, scores = aligned_zeros((BLOCK, x.shape[1]), x), aligned_zeros((BLOCK, len(bias)), x)
    for first in range(start, stop, BLOCK):
        size = score_next(x, first, stop, center, panels, rows, scores)
        for i in range(size):
            length = np.float32(0)
            for f in range(rows.shape[1]):
                length += rows[i, f] * rows[i, f]
            out[first + i] = best_score(scores, i) >= share * length or not finite(length)
