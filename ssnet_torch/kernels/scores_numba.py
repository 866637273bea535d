"""Score rows against a codebook a block at a time, so that the scores are used while they are still in the cache.

All arrays are contiguous float32.
"""

import numpy as np

from ssnet_torch.kernels.threads import inlined, jit
from ssnet_torch.kernels.tiles_numba import PANEL, TILE, shifted, tile, view
from ssnet_torch.kernels.vectors_numba import VECTOR, aligned_zeros, filled, larger, largest, load, reaches, store

LANES, COLUMNS = VECTOR // 4, PANEL // 4
BLOCK = 8 * TILE


@jit
def pack(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Cut ``(K, C)`` weights into panels of ``(C + 1, COLUMNS)``, bias first. The padding scores minus infinity."""
    count, depth = -(-len(bias) // COLUMNS), weight.shape[1] + 1
    panels = aligned_zeros((count * depth, COLUMNS), bias).reshape(count, depth, COLUMNS)
    panels[-1, 0] = -np.inf
    for k in range(len(bias)):
        panels[k // COLUMNS, 0, k % COLUMNS] = bias[k]
        for c in range(1, depth):
            panels[k // COLUMNS, c, k % COLUMNS] = weight[k, c - 1]
    return panels


@inlined
def center_row(out: np.ndarray, place: int, x: np.ndarray, row: int, center: np.ndarray) -> None:
    """``out[place] = x[row] - center``, which leaves the padding alone."""
    width = len(center)
    for c in range(0, width if width >= LANES else 0, LANES):
        # The last vector overlaps the one before it.
        at = min(c, width - LANES)
        store(out, (place, at), load(x, (row, at)) - load(center, (at,)))
    for c in range(width if width < LANES else 0):
        out[place, c] = x[row, c] - center[c]


@jit
def score_block(rows: np.ndarray, count: int, panels: np.ndarray, scores: np.ndarray) -> None:
    """Fill the first ``count`` of ``(BLOCK, K)`` scores, with K padded, from as many rows."""
    for place in range(len(panels)):
        panel, columns = view(panels[place]), min(COLUMNS, scores.shape[1] - place * COLUMNS)
        bias, weight = (panel[0], 0, panel[2]), shifted(panel, 1, 0)
        for i in range(0, count, TILE):
            out = shifted(view(scores), i, place * COLUMNS)
            tile(rows, out, bias, shifted(view(rows), i, 0), weight, TILE, panels.shape[1] - 1, columns)


@inlined
def score_next(
    x: np.ndarray, first: int, stop: int, center: np.ndarray, panels: np.ndarray, rows: np.ndarray, scores: np.ndarray
) -> int:
    """Centre up to a block of ``x[first:stop]`` into ``rows``, score them, and return how many there were."""
    count = min(BLOCK, stop - first)
    for i in range(count):
        center_row(rows, i, x, first + i, center)
    score_block(rows, count, panels, scores)
    return count


@inlined
def best_score(scores: np.ndarray, row: int) -> float:
    """The largest of a row's scores, passing over NaN."""
    best = filled(np.float32(-np.inf))
    for k in range(0, scores.shape[1], LANES):
        best = larger(load(scores, (row, k)), best)
    return largest(best)


@inlined
def reaching(scores: np.ndarray, row: int, first: int, bar: float) -> int:
    """One bit for each of the 64 scores from ``first`` on that reaches the bar."""
    bits = 0
    for k in range(0, min(64, scores.shape[1] - first), LANES):
        bits |= reaches(load(scores, (row, first + k)), bar) << k
    return bits
