"""Make each label one 4-connected piece, on the CPU, working on horizontal runs of equal labels.

A label keeps its largest piece. Any other piece joins the kept piece next to it whose cluster is nearest in colour.
With none next to it, it follows its neighbour towards the largest piece of all, which cannot lead in a circle.
Ties go to the piece that starts first.

The loops avoid branches, which the ragged edges of superpixels make unpredictable.
"""

import numpy as np
from numpy import int32, int64, ndarray, uint32, uint64

from ssnet_torch.kernels.threads import jit

LOW_HALF, NO_CHOICE = 2**32 - 1, 2**63 - 1


@jit
def _runs(labels: ndarray) -> ndarray:
    """The flat position at which each run starts, and then the image's size."""
    height, width = labels.shape
    starts, count = np.empty(height * width + 1, int32), 0
    for y in range(height):
        last = -1
        for x in range(width):
            starts[uint64(count)] = y * width + x
            count += labels[y, x] != last
            last = labels[y, x]
    starts[count] = height * width
    return starts[: count + 1]


@jit
def _contacts(starts: ndarray, label: ndarray, width: int) -> tuple[ndarray, ndarray]:
    """The ``(n, 2)`` pairs of runs that touch: those with equal labels, and the others."""
    runs = len(label)
    pairs = np.empty((3 * runs + 1, 2), uint32)
    equal, unequal = 0, 3 * runs
    upper, lower = 0, int(np.searchsorted(starts, width))
    while lower < runs:
        same = label[uint64(upper)] == label[uint64(lower)]
        slot = uint64(equal if same else unequal)
        pairs[slot, 0], pairs[slot, 1] = upper, lower
        equal, unequal = equal + same, unequal - (not same)
        lead = starts[uint64(upper + 1)] + width - starts[uint64(lower + 1)]
        upper, lower = upper + (lead <= 0), lower + (lead >= 0)
    for run in range(1, runs):
        pairs[uint64(unequal), 0], pairs[uint64(unequal), 1] = run - 1, run
        unequal -= int(uint32(starts[run]) % uint32(width) > 0)
    return pairs[:equal], pairs[unequal + 1 :]


@jit
def _pieces(runs: int, links: ndarray) -> ndarray:
    """For each run, the first run of its piece."""
    piece = np.arange(runs).astype(uint32)
    for i in range(len(links)):
        a, b = piece[links[i, 0]], piece[links[i, 1]]
        while (piece[a] != a) | (piece[b] != b):
            piece[a] = piece[piece[a]]
            a, b = piece[a], piece[b]
        piece[max(a, b)] = min(a, b)
    for run in range(runs):
        piece[run] = piece[piece[run]]
    return piece


@jit
def _choose(
    borders: ndarray, starts: ndarray, piece: ndarray, kept: ndarray, color: ndarray, goal: int, width: int
) -> ndarray:
    """For each stray piece, the piece that it joins, in the low half of a key whose high half is the cost."""
    offers, count = np.empty((2 * len(borders) + 1, 2), uint32), 0
    for i in range(len(borders)):
        for side in range(2):
            offers[uint64(count), 0], offers[uint64(count), 1] = borders[i, side], borders[i, 1 - side]
            count += not kept[borders[i, side]]
    choice = np.full(len(piece), NO_CHOICE)
    for i in range(count):
        run, other = offers[i, 0], offers[i, 1]
        cost = 0
        for c in range(3):
            cost += (color[run, c] - color[other, c]) * (color[run, c] - color[other, c])
        choice[piece[run]] = min(choice[piece[run]], cost << 32 | piece[other] | (kept[other] - 1) & NO_CHOICE)
    for i in range(count):
        run, other = offers[i, 0], offers[i, 1]
        if choice[piece[run]] >> 32 >= 2**30:
            x = min(max(goal % width, starts[run] % width), (starts[run + 1] - 1) % width)
            x = min(max(x, starts[other] % width), (starts[other + 1] - 1) % width)
            cost = 2**30 + abs(starts[other] // width - goal // width) + abs(x - goal % width)
            choice[piece[run]] = min(choice[piece[run]], cost << 32 | piece[other])
    return choice


@jit
def connect(labels: ndarray, colors: ndarray) -> None:
    """Repair ``(H, W)`` labels in place. The first three columns of ``colors`` are each label's int32 colour."""
    width, flat = labels.shape[1], labels.reshape(-1)
    starts = _runs(labels)
    runs = len(starts) - 1
    label, color = np.empty(runs, uint32), np.empty((runs, 3), int32)
    for run in range(runs):
        label[run] = flat[uint32(starts[run])]
        for c in range(3):
            color[run, c] = colors[label[run], c]
    links, borders = _contacts(starts, label, width)
    piece = _pieces(runs, links)

    size, largest = np.zeros(runs, int64), np.zeros(len(colors), int64)
    for run in range(runs):
        size[piece[run]] += starts[run + 1] - starts[run]
        largest[label[run]] = max(largest[label[run]], (size[piece[run]] << 32) + 2**31 - 1 - piece[run])
    kept, strays, count = np.empty(runs, np.bool_), np.empty(runs, uint32), 0
    for run in range(runs):
        kept[run] = 2**31 - 1 - (largest[label[run]] & LOW_HALF) == piece[run]
        strays[uint64(count)] = run
        count += not kept[run]

    choice = _choose(borders, starts, piece, kept, color, starts[2**31 - 1 - (largest.max() & LOW_HALF)], width)
    for run in strays[:count]:
        home = choice[piece[run]] & LOW_HALF
        while not kept[home]:
            home = choice[home] & LOW_HALF
        choice[piece[run]] = home
        position = int64(starts[run])
        while position < starts[run + 1]:
            flat[uint64(position)] = label[home]
            position += 1
