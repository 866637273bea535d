"""Make each label one 4-connected piece, on the CPU, working on horizontal runs of equal labels.

A label keeps its largest piece. Any other piece joins the kept piece next to it whose cluster is nearest in colour.
With none next to it, it follows its neighbour towards the largest piece of all, which cannot lead in a circle.
Ties go to the piece that starts first.
"""

import numpy as np
from numpy import int32, int64, ndarray, uint32

from ssnet_torch.kernels.threads import jit


@jit
def _runs(labels: ndarray) -> ndarray:
    """The flat position at which each run starts, and then the image's size."""
    height, width = labels.shape
    starts, count = np.empty(height * width + 1, int32), 0
    for y in range(height):
        last = -1
        for x in range(width):
            starts[np.uint64(count)] = y * width + x
            count += labels[y, x] != last
            last = labels[y, x]
    starts[count] = height * width
    return starts[: count + 1]


@jit
def _overlaps(starts: ndarray, width: int) -> ndarray:
    """``(n, 2)``: each run that lies on another, and that other."""
    runs = len(starts) - 1
    pairs, count = np.empty((2 * runs, 2), uint32), 0
    upper, lower = 0, np.searchsorted(starts, width)
    while lower < runs:
        pairs[np.uint64(count), 0], pairs[np.uint64(count), 1] = upper, lower
        lead = starts[np.uint64(upper + 1)] + width - starts[np.uint64(lower + 1)]
        count, upper, lower = count + 1, upper + (lead <= 0), lower + (lead >= 0)
    return pairs[:count]


@jit
def _pieces(label: ndarray, pairs: ndarray) -> ndarray:
    """For each run, the first run of its piece."""
    piece = np.arange(len(label)).astype(uint32)
    for i in range(len(pairs)):
        a, b = pairs[i, 0], pairs[i, 1]
        if label[a] == label[b]:
            while piece[a] != a:
                piece[a] = piece[piece[a]]
                a = piece[a]
            while piece[b] != b:
                b = piece[b]
            piece[max(a, b)] = min(a, b)
    for run in range(len(piece)):
        piece[run] = piece[piece[run]]
    return piece


@jit
def connect(labels: ndarray, colors: ndarray) -> None:
    """Repair ``(H, W)`` labels in place. The first three columns of ``colors`` are each label's int32 colour."""
    width, flat = labels.shape[1], labels.reshape(-1)
    starts = _runs(labels)
    runs = len(starts) - 1
    label = np.empty(runs, uint32)
    for run in range(runs):
        label[run] = flat[starts[run]]
    pairs = _overlaps(starts, width)
    piece = _pieces(label, pairs)

    size, largest = np.zeros(runs, int32), np.full(len(colors), -1)
    for run in range(runs):
        size[piece[run]] += starts[run + 1] - starts[run]
    for run in range(runs):
        if size[run] and (largest[label[run]] < 0 or size[run] > size[largest[label[run]]]):
            largest[label[run]] = run
    kept = np.empty(runs, np.bool_)
    for run in range(runs):
        kept[run] = largest[label[run]] == piece[run]
    goal_y, goal_x = divmod(starts[np.argmax(size)], width)
    choice = np.full(runs, 2**63 - 1)

    def offer(run: int, other: int, first: int, last: int) -> None:
        """Let a stray run's piece consider another run, which touches it from flat position first to last."""
        if kept[other]:
            cost = 0
            for c in range(3):
                cost += (colors[label[run], c] - colors[label[other], c]) ** 2
        elif label[run] != label[other]:
            y, x = divmod(first, width)
            cost = 2**30 + abs(y - goal_y) + max(x - goal_x, goal_x - (x + last - first), 0)
        else:
            return
        choice[piece[run]] = min(choice[piece[run]], cost << 32 | int64(piece[other]))

    for i in range(len(pairs)):
        upper, lower = pairs[i, 0], pairs[i, 1]
        if not (kept[upper] and kept[lower]):
            first, last = (
                max(starts[upper] + width, starts[lower]),
                min(starts[upper + 1] + width, starts[lower + 1]) - 1,
            )
            if not kept[upper]:
                offer(upper, lower, first, last)
            if not kept[lower]:
                offer(lower, upper, first - width, last - width)
    for run in range(runs):
        if not kept[run]:
            if starts[run] % width:
                offer(run, run - 1, starts[run] - 1, starts[run] - 1)
            if starts[run + 1] % width:
                offer(run, run + 1, starts[run + 1], starts[run + 1])

    for run in range(runs):
        if not kept[run]:
            home = int64(piece[run])
            while not kept[home]:
                home = choice[home] & 0xFFFFFFFF
            choice[piece[run]] = home
            for position in range(starts[run], starts[run + 1]):
                flat[np.uint64(position)] = label[home]
