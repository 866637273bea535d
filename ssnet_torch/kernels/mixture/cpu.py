"""Posteriors and weighted residuals, for the components whose scores are near a row's best."""

import numpy as np
from numpy import float32, ndarray, uint64

from ssnet_torch.kernels.threads import jit

# A component whose score is further below the best has a share under float32's rounding error.
REACH = float32(17)


@jit
def accumulate(
    start: int,
    stop: int,
    x: ndarray,
    regions: ndarray,
    scores: ndarray,
    peaks: ndarray,
    means: ndarray,
    min_posterior: float,
    counts: ndarray,
    sums: ndarray,
    likelihood: ndarray,
) -> None:
    """Each task is one piece of one image's rows, and has its own place in the three outputs."""
    length, pieces = x.shape[1], counts.shape[1]
    near, shares = np.empty(len(means), np.uint32), np.empty(len(means), float32)
    for task in range(start, stop):
        b, piece = task // pieces, task % pieces
        for n in range(uint64(length * piece // pieces), uint64(length * (piece + 1) // pieces)):
            if regions[b, :, n].max() < 0:
                continue
            peak, found, total = peaks[b, n], 0, float32(0)
            for k in range(len(means)):
                near[uint64(found)] = k
                found += scores[b, n, k] - peak > -REACH
            for j in range(found):
                shares[j] = np.exp(scores[b, n, near[j]] - peak)
                total += shares[j]
            likelihood[b, piece] += peak + np.log(total)
            for j in range(found):
                k, share = near[j], shares[j] / total
                for partition in range(regions.shape[1] if share > min_posterior else 0):
                    region = regions[b, partition, n]
                    if region >= 0:
                        counts[b, piece, region, k] += share
                        for c in range(x.shape[2]):
                            residual = x[b, n, c] - means[k, c]
                            sums[b, piece, region, 0, k, c] += share * residual
                            sums[b, piece, region, 1, k, c] += share * residual * residual
