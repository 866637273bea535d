"""The CPU loop of :mod:`ssnet_torch.kernels.mixture`."""

import numpy as np

from ssnet_torch.kernels.scores_numba import BLOCK, LANES, largest, lowest_bit, reaching, score_block
from ssnet_torch.kernels.threads import jit


@jit
def _score_next(
    rows: np.ndarray,
    labels: np.ndarray,
    following: int,
    end: int,
    center: np.ndarray,
    panels: np.ndarray,
    members: np.ndarray,
    lifted: np.ndarray,
    scores: np.ndarray,
) -> tuple[int, int]:
    """Lift and score the next block of rows that lie in some region. Returns its size, and where it ended."""
    size, width = 0, rows.shape[1]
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
    return size, following


@jit
def _posteriors(scores: np.ndarray, i: int, least: float, near: np.ndarray, shares: np.ndarray) -> tuple[int, float]:
    """List row i's components whose posteriors are above ``least``. Returns their number, and the log likelihood."""
    best, found, total = largest(scores, i), 0, np.float32(0)
    if not np.isfinite(best):
        return 0, np.nan
    bar = best + np.float32(np.log(least))
    for column in range(0, scores.shape[1], LANES):
        bits = reaching(scores, i, column, bar)
        while bits:
            near[found] = column + lowest_bit(bits)
            shares[found] = np.exp(scores[i, near[found]] - best)
            total += shares[found]
            bits &= bits - 1
            found += 1
    kept = 0
    for j in range(found):
        near[kept], shares[kept] = near[j], shares[j] / total
        kept += shares[kept] > least
    return kept, best + np.log(total)


@jit
def _workspace(width: int, panels: np.ndarray) -> tuple[np.ndarray, ...]:
    count = len(panels) * LANES
    members, near, shares = np.empty(BLOCK, np.uint64), np.empty(count, np.uint64), np.empty(count, np.float32)
    return members, np.zeros((BLOCK, 2 * width), np.float32), np.empty((BLOCK, count), np.float32), near, shares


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
    members, lifted, scores, near, shares = _workspace(width, panels)
    for task in range(start, stop):
        rows, labels, piece = x[task // pieces], regions[task // pieces], task % pieces
        mass, moments = counts[task], sums[task]
        following, end = length * piece // pieces, length * (piece + 1) // pieces
        while following < end:
            size, following = _score_next(rows, labels, following, end, center, panels, members, lifted, scores)
            for i in range(size):
                n, (found, density) = members[i], _posteriors(scores, i, min_posterior, near, shares)
                likelihood[task] += density
                for partition in range(len(labels)):
                    if labels[partition, n] < 0:
                        continue
                    region = np.uint64(labels[partition, n])
                    for j in range(found):
                        k, posterior = near[j], shares[j]
                        mass[region, k] += posterior
                        for c in range(width):
                            residual = rows[n, c] - means[k, c]
                            moments[region, 0, k, c] += posterior * residual
                            moments[region, 1, k, c] += posterior * residual * residual


@jit
def differentiate(
    start: int,
    stop: int,
    x: np.ndarray,
    regions: np.ndarray,
    means: np.ndarray,
    center: np.ndarray,
    panels: np.ndarray,
    min_posterior: float,
    weight: np.ndarray,
    grad_counts: np.ndarray,
    grad_sums: np.ndarray,
    grad_x: np.ndarray,
    grad_weight: np.ndarray,
) -> None:
    """The backward of :func:`accumulate`. Each task has its own ``grad_weight``, whose last column is the bias's."""
    length, width = x.shape[1:]
    pieces = len(grad_weight) // len(x)
    members, lifted, scores, near, shares = _workspace(width, panels)
    worth, pull = np.empty_like(shares), np.empty(2 * width, np.float32)
    for task in range(start, stop):
        image, piece, own = task // pieces, task % pieces, grad_weight[task]
        rows, labels, out, upstream = x[image], regions[image], grad_x[image], grad_sums[image]
        following, end = length * piece // pieces, length * (piece + 1) // pieces
        while following < end:
            size, following = _score_next(rows, labels, following, end, center, panels, members, lifted, scores)
            for i in range(size):
                n, found = members[i], _posteriors(scores, i, min_posterior, near, shares)[0]
                # Through the residuals, while finding what each posterior is worth.
                worth[:found], mean = 0, np.float32(0)
                for partition in range(len(labels)):
                    if labels[partition, n] < 0:
                        continue
                    region = np.uint64(labels[partition, n])
                    for j in range(found):
                        k, posterior = near[j], shares[j]
                        total = grad_counts[image, region, k]
                        for c in range(width):
                            residual = rows[n, c] - means[k, c]
                            second = upstream[region, 1, k, c] * residual
                            both = upstream[region, 0, k, c] + second
                            total += both * residual
                            out[n, c] += posterior * (both + second)
                        worth[j] += total
                        mean += posterior * total
                # Through the posteriors.
                pull[:] = 0
                for j in range(found):
                    k, grad_score = near[j], shares[j] * (worth[j] - mean)
                    own[k, 2 * width] += grad_score
                    for c in range(2 * width):
                        pull[c] += grad_score * weight[k, c]
                        own[k, c] += grad_score * lifted[i, c]
                for c in range(width):
                    out[n, c] += pull[c] + np.float32(2) * lifted[i, c] * pull[np.uint64(width + c)]
