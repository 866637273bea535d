"""The CPU loop of :mod:`ssnet_torch.kernels.mixture`."""

import numpy as np

from ssnet_torch.kernels.scores_numba import BLOCK, LANES, largest, lowest_bit, reaching, score_block
from ssnet_torch.kernels.threads import jit


@jit
def accumulate(
    start: int,
    stop: int,
    x: np.ndarray,
    regions: np.ndarray,
    means: np.ndarray,
    center: np.ndarray,
    panels: np.ndarray,
    min_posterior: float,
    counts: np.ndarray,
    sums: np.ndarray,
    likelihood: np.ndarray,
) -> None:
    """Each task is one piece of one image's rows, and has its own place in the three outputs."""
    length, width = x.shape[1:]
    pieces = len(counts) // len(x)
    reach = np.float32(np.log(min_posterior))
    lifted = np.zeros((BLOCK, 2 * width), np.float32)
    scores = np.empty((BLOCK, len(panels) * LANES), np.float32)
    members = np.empty(BLOCK, np.uint64)
    near = np.empty(scores.shape[1], np.uint64)
    weights = np.empty(scores.shape[1], np.float32)
    for task in range(start, stop):
        rows, labels, piece = x[task // pieces], regions[task // pieces], task % pieces
        mass, moments = counts[task], sums[task]
        following, end = length * piece // pieces, length * (piece + 1) // pieces
        while following < end:
            size = 0
            while following < end and size < BLOCK:
                used = False
                for partition in range(len(labels)):
                    used |= labels[partition, following] >= 0
                members[size] = following
                size += used
                following += 1
            for i in range(size):
                n = members[i]
                for c in range(width):
                    lifted[i, c] = rows[n, c] - center[c]
                for c in range(width):
                    lifted[i, np.uint64(width + c)] = (rows[n, c] - center[c]) ** 2
            score_block(lifted, size, panels, scores)
            for i in range(size):
                n, best, found, total = members[i], largest(scores, i), 0, np.float32(0)
                for column in range(0, scores.shape[1], LANES):
                    bits = reaching(scores, i, column, best + reach) if np.isfinite(best) else 0
                    while bits:
                        near[found] = column + lowest_bit(bits)
                        weights[found] = np.exp(scores[i, near[found]] - best)
                        total += weights[found]
                        bits &= bits - 1
                        found += 1
                likelihood[task] += best + np.log(total) if found else np.nan
                for partition in range(len(labels)):
                    if labels[partition, n] < 0:
                        continue
                    region = np.uint64(labels[partition, n])
                    for j in range(found):
                        k, posterior = near[j], weights[j] / total
                        if posterior > min_posterior:
                            mass[region, k] += posterior
                            for c in range(width):
                                residual = rows[n, c] - means[k, c]
                                moments[region, 0, k, c] += posterior * residual
                                moments[region, 1, k, c] += posterior * residual * residual
