"""The CPU loop of :mod:`ssnet_torch.kernels.nearest`."""

import numpy as np

from ssnet_torch.kernels.scores_numba import BLOCK, best_score, pack, reaching, score_next
from ssnet_torch.kernels.threads import finite, jit
from ssnet_torch.kernels.vectors_numba import aligned_zeros, lowest_bit


@jit
def best_scores(
    start: int, stop: int, x: np.ndarray, center: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray
) -> None:
    panels, lowest = pack(weight, bias), np.empty(BLOCK, np.float32)
    rows, scores = aligned_zeros((BLOCK, x.shape[1]), x), aligned_zeros((BLOCK, len(bias)), x)
    for first in range(start, stop, BLOCK):
        size = score_next(x, first, stop, center, panels, rows, scores)
        # Without branches, and with the rows inside the places, the processor overlaps the rows' searches.
        for place in range(out.shape[1]):
            for i in range(size):
                lowest[i] = best_score(scores, i)
            for i in range(size):
                k = 0
                for column in range((scores.shape[1] - 1) // 64 * 64, -1, -64):
                    bits = reaching(scores, i, column, lowest[i])
                    k = column + lowest_bit(bits) if bits else k
                out[first + i, place], scores[i, np.uint64(k)] = k, np.nan
        for i in range(size):
            # The row held NaN or inf, and any distinct codewords will do.
            for place in range(0 if finite(lowest[i]) else out.shape[1]):
                out[first + i, place] = place
