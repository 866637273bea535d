"""The CPU loops of :mod:`ssnet_torch.kernels.mixture`. The means are centred, and all but x have padded rows."""

import numpy as np
from numpy import ndarray

from ssnet_torch.kernels.scores_numba import BLOCK, LANES, best_score, center_row, pack, reaching, score_block
from ssnet_torch.kernels.threads import inlined, jit
from ssnet_torch.kernels.vectors_numba import aligned_zeros, decay, filled, load, lowest_bit, store, total

# The (B, N, C) rows, their (B, P, N) regions, the centre, the means, the weights and the least posterior.
Inputs = tuple[ndarray, ndarray, ndarray, ndarray, ndarray, float]
# The packed weights; and for a block of rows their numbers, they less the centre, those lifted, and their posteriors.
Workspace = tuple[ndarray, ndarray, ndarray, ndarray, ndarray]


@jit
def _workspace(inputs: Inputs) -> Workspace:
    x, weight, width = inputs[0], inputs[4], inputs[0].shape[2]
    panels, members = pack(weight[:, : 2 * width], weight[:, 2 * width]), np.empty(BLOCK, np.int64)
    # As wide as the means, whose padding may be more than a vector's, or reading a row would reach into the next.
    centred, lifted = aligned_zeros((BLOCK, inputs[3].shape[1]), x), aligned_zeros((BLOCK, 2 * width + LANES), x)
    return panels, members, centred, lifted, aligned_zeros((BLOCK, len(weight)), x)


@jit
def _next_block(inputs: Inputs, image: int, following: int, end: int, space: Workspace) -> tuple[int, int, float]:
    """Fill the workspace with rows that lie in some region. Returns their number, their end and log likelihood."""
    rows, labels, center, width = inputs[0][image], inputs[1][image], inputs[2], len(inputs[2])
    (panels, members, centred, lifted, shares), peaks = space, np.empty(BLOCK, np.float32)
    size, heights, masses = 0, 0.0, 1.0
    while following < end and size < BLOCK:
        members[size], used = following, False
        for partition in range(len(labels)):
            used |= labels[partition, following] >= 0
        size, following = size + used, following + 1
    for i in range(size):
        center_row(centred, i, rows, members[i], center)
    for i in range(size):
        for c in range(0, width, LANES):
            store(lifted, (i, c), load(centred, (i, c)))
        for c in range(0, width, LANES):
            store(lifted, (i, width + c), load(centred, (i, c)) * load(centred, (i, c)))
        lifted[i, 2 * width] = 1
    score_block(lifted, size, panels, shares)
    for i in range(size):
        peaks[i] = best_score(shares, i)
    for i in range(size):
        sums = filled(np.float32(0))
        for k in range(0, shares.shape[1], LANES):
            share = decay(load(shares, (i, k)) - peaks[i])
            store(shares, (i, k), share)
            sums += share
        heights, masses = heights + peaks[i], masses * total(sums)
        for k in range(0, shares.shape[1], LANES):
            store(shares, (i, k), load(shares, (i, k)) * (np.float32(1) / total(sums)))
    return size, following, heights + np.log(masses)


@inlined
def _list(shares: ndarray, i: int, least: float, near: ndarray) -> int:
    """List row i's components whose posteriors reach ``least``, and return their number."""
    found = 0
    for column in range(0, shares.shape[1], 64):
        bits = reaching(shares, i, column, least)
        while bits:
            near[np.uint64(found)], found, bits = column + lowest_bit(bits), found + 1, bits & bits - 1
    return found


@jit
def accumulate(start: int, stop: int, inputs: Inputs, counts: ndarray, sums: ndarray, likelihood: ndarray) -> None:
    """Each task is one piece of one image's rows, and has its own place in the three outputs."""
    regions, means, least, space = inputs[1], inputs[3], inputs[5], _workspace(inputs)
    _, members, centred, _, shares = space
    pieces, near, length = len(counts) // len(regions), np.empty(len(means), np.uint32), regions.shape[2]
    for task in range(start, stop):
        image, piece = divmod(task, pieces)
        following, end = length * piece // pieces, length * (piece + 1) // pieces
        while following < end:
            size, following, density = _next_block(inputs, image, following, end, space)
            likelihood[task] += density
            for i in range(size):
                found = _list(shares, i, least, near)
                for partition in range(regions.shape[1]):
                    region = regions[image, partition, members[i]]
                    for j in range(found if region >= 0 else 0):
                        k = near[j]
                        share = shares[i, k]
                        counts[task, np.uint64(region), k] += share
                        for c in range(0, means.shape[1], LANES):
                            residual = load(centred, (i, c)) - load(means, (k, c))
                            first, second = (task, region, k, 0, c), (task, region, k, 1, c)
                            store(sums, first, load(sums, first) + share * residual)
                            store(sums, second, load(sums, second) + share * residual * residual)


@jit
def differentiate(
    start: int, stop: int, inputs: Inputs, grad_counts: ndarray, grad_sums: ndarray, grad_x: ndarray, own: ndarray
) -> None:
    """The backward of :func:`accumulate`. Each task has its ``own`` gradient of the weights."""
    (x, regions, _, means, weight, least), space = inputs, _workspace(inputs)
    (members, centred, lifted, shares), length = space[1:], x.shape[1]
    pieces, near, worth = len(own) // len(x), np.empty(len(means), np.uint32), np.empty(len(means), np.float32)
    pull = aligned_zeros((1, weight.shape[1] + LANES), x)
    for task in range(start, stop):
        image, piece = divmod(task, pieces)
        following, end = length * piece // pieces, length * (piece + 1) // pieces
        while following < end:
            size, following = _next_block(inputs, image, following, end, space)[:2]
            for i in range(size):
                n, found, mean = members[i], _list(shares, i, least, near), np.float32(0)
                # Through the residuals, while finding what each posterior is worth.
                for j in range(found):
                    k, sums, direct = near[j], filled(np.float32(0)), np.float32(0)
                    share = shares[i, k]
                    for partition in range(regions.shape[1]):
                        region = regions[image, partition, n]
                        if region < 0:
                            continue
                        direct += grad_counts[image, np.uint64(region), k]
                        for c in range(0, means.shape[1], LANES):
                            residual = load(centred, (i, c)) - load(means, (k, c))
                            second = load(grad_sums, (image, region, k, 1, c)) * residual
                            both = load(grad_sums, (image, region, k, 0, c)) + second
                            sums += both * residual
                            store(grad_x, (image, n, c), load(grad_x, (image, n, c)) + share * (both + second))
                    worth[j] = direct + total(sums)
                    mean += share * worth[j]
                # Through the posteriors.
                for j in range(found):
                    worth[j] = shares[i, near[j]] * (worth[j] - mean)
                for c in range(0, weight.shape[1], LANES):
                    sums, entries = filled(np.float32(0)), load(lifted, (i, c))
                    for j in range(found):
                        k, slope = near[j], worth[j]
                        sums += slope * load(weight, (k, c))
                        store(own, (task, k, c), load(own, (task, k, c)) + slope * entries)
                    store(pull, (0, c), sums)
                for c in range(0, means.shape[1], LANES):
                    through = load(pull, (0, c)) + 2 * load(centred, (i, c)) * load(pull, (0, x.shape[2] + c))
                    store(grad_x, (image, n, c), load(grad_x, (image, n, c)) + through)
