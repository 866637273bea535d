"""The CPU loop of :mod:`ssnet_torch.kernels.nearest`."""

import numpy as np

from ssnet_torch.kernels.scores_numba import BLOCK, LANES, largest, lowest_bit, reaching, score_block
from ssnet_torch.kernels.threads import jit


@jit
def best_scores(start: int, stop: int, x: np.ndarray, center: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    width, count = x.shape[1], out.shape[1]
    rows = np.zeros((BLOCK, width), np.float32)
    scores = np.empty((BLOCK, len(panels) * LANES), np.float32)
    kept = np.empty(count, np.float32)
    for first in range(start, stop, BLOCK):
        size = min(BLOCK, stop - first)
        for i in range(size):
            for c in range(width):
                rows[i, c] = x[first + i, c] - center[c]
        score_block(rows, size, panels, scores)
        for i in range(size):
            for place in range(count):
                kept[place], out[first + i, place] = -np.inf, place
            bar = largest(scores, i) if count == 1 else kept[-1]
            for column in range(0, scores.shape[1], LANES):
                bits = reaching(scores, i, column, max(bar, kept[-1]))
                while bits:
                    k = column + lowest_bit(bits)
                    bits &= bits - 1
                    if scores[i, k] > kept[-1]:
                        place = count - 1
                        while place > 0 and scores[i, k] > kept[place - 1]:
                            kept[place], out[first + i, place] = kept[place - 1], out[first + i, place - 1]
                            place -= 1
                        kept[place], out[first + i, place] = scores[i, k], k
