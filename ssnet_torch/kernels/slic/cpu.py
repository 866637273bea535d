"""SLIC on the CPU. A point is (L, a, b, y, x), and chooses among the clusters of the 3 x 3 cells around its own."""

import numpy as np
import torch
from numpy import int32, ndarray, uint32, uint64
from torch import Tensor

from ssnet_torch.kernels.slic.connectivity_cpu import connect
from ssnet_torch.kernels.slic.lab import LEVELS, TO_XYZ, tables
from ssnet_torch.kernels.slic.op import ITERATIONS, LATTICE, SAMPLES, Grid
from ssnet_torch.kernels.threads import jit, parallel_for


@jit
def _to_lab(image: ndarray, linear: ndarray, root: ndarray, unit: int, lab: ndarray) -> None:
    """Fill ``(3, H, W)`` with Lab in integers, shifted so that none is negative."""
    width = image.shape[2]
    row = np.empty((3, width), int32)
    for y in range(image.shape[1]):
        for c in range(3):
            for x in range(width):
                value = image[c, y, x] if image[c, y, x] > 0 else np.float32(0)
                value = value if value < 1 else np.float32(1)
                row[c, x] = (int32(value * np.float32(2 * LEVELS)) + 1) >> 1
        for x in range(width):
            r, g, b = linear[uint32(row[0, x])], linear[uint32(row[1, x])], linear[uint32(row[2, x])]
            for c in range(3):
                row[c, x] = root[uint32(TO_XYZ[c][0] * r + TO_XYZ[c][1] * g + TO_XYZ[c][2] * b + 2**14) >> 15]
        for x in range(width):
            fx, fy, fz = row[0, x], row[1, x], row[2, x]
            lab[0, y, x] = int32(unit * 116 * fy) >> 14
            lab[1, y, x] = int32(unit * (500 * (fx - fy) + 2**21)) >> 14
            lab[2, y, x] = int32(unit * (200 * (fy - fz) + 2**21)) >> 14


@jit
def _assign(
    points: ndarray, count: int, centres: ndarray, cell: int, grid: Grid, near: ndarray, label: ndarray
) -> None:
    """Label the first ``count`` of a cell's ``(5, n)`` points. A centre is a point followed by its cluster's size."""
    row, col = divmod(cell, grid.cols)
    live = 0
    for r in range(max(row - 1, 0), min(row + 2, grid.rows)):
        for k in range(r * grid.cols + max(col - 1, 0), r * grid.cols + min(col + 2, grid.cols)):
            for c in range(5):
                near[6 * live + c] = centres[k, c]
            near[6 * live + 5] = k
            live += centres[k, 5] > 0
    # Repeats change nothing, and with a fixed count of nine the compiler keeps the search in vector registers.
    for i in range(6 * live, 54):
        near[i] = near[i - 6]
    for i in range(count):
        best, nearest = int32(2**31 - 1), int32(0)
        for k in range(9):
            total = 0
            for c in range(5):
                offset = points[c, i] - near[6 * k + c]
                total += offset * offset
            distance, cluster = int32(total), near[6 * k + 5]
            nearest = cluster if distance < best else nearest
            best = min(distance, best)
        label[i] = nearest


@jit
def _bounds(cell: int, grid: Grid, height: int, width: int) -> tuple[int, int, int, int]:
    """A cell's top, left, height and width."""
    row, col = divmod(cell, grid.cols)
    top, left = row * height // grid.rows, col * width // grid.cols
    return top, left, (row + 1) * height // grid.rows - top, (col + 1) * width // grid.cols - left


@jit
def _cluster(lab: ndarray, grid: Grid) -> ndarray:
    cells = grid.rows * grid.cols
    points = np.empty((cells, 5, SAMPLES), int32)
    for cell in range(cells):
        top, left, height, width = _bounds(cell, grid, lab.shape[1], lab.shape[2])
        for i in range(SAMPLES):
            y = top + (2 * i + 1) * height // (2 * SAMPLES)
            x = left + (2 * (i * LATTICE % SAMPLES) + 1) * width // (2 * SAMPLES)
            points[cell, 3, i], points[cell, 4, i] = y * grid.pixel_unit >> 16, x * grid.pixel_unit >> 16
            for c in range(3):
                points[cell, c, i] = lab[c, uint32(y), uint32(x)]

    near, label, centres = np.empty(54, int32), np.empty(SAMPLES, int32), np.empty((cells, 6), int32)
    # Few samples move in a step, so the sums are corrected and not made anew. All start in a spare cluster.
    sums, member = np.zeros((cells + 1, 6), np.int64), np.full((cells, SAMPLES), cells, uint32)
    for step in range(ITERATIONS):
        for cell in range(cells):
            if step == 0:
                label[:] = cell
            else:
                _assign(points[cell], SAMPLES, centres, cell, grid, near, label)
            for i in range(SAMPLES):
                old, new = member[cell, i], uint32(label[i])
                if old != new:
                    member[cell, i] = new
                    for c in range(6):
                        value = points[cell, c, i] if c < 5 else 1
                        sums[old, c] -= value
                        sums[new, c] += value
        for cell in range(cells):
            centres[cell, 5] = sums[cell, 5]
            for c in range(5):
                centres[cell, c] = sums[cell, c] // max(sums[cell, 5], 1)
    return centres


@jit
def _label(lab: ndarray, centres: ndarray, grid: Grid, labels: ndarray) -> None:
    room = (lab.shape[1] // grid.rows + 1) * (lab.shape[2] // grid.cols + 1) + 16
    points, near, label = np.zeros((5, room), int32), np.empty(54, int32), np.empty(room, int32)
    for cell in range(grid.rows * grid.cols):
        top, left, height, width = _bounds(cell, grid, lab.shape[1], lab.shape[2])
        # Unsigned indices spare Numba's test for negative ones.
        for y in range(height):
            for x in range(width):
                i = uint64(y * width + x)
                for c in range(3):
                    points[c, i] = lab[c, uint64(top + y), uint64(left + x)]
                points[3, i], points[4, i] = (top + y) * grid.pixel_unit >> 16, (left + x) * grid.pixel_unit >> 16
        # Whole vectors are quicker than a scalar tail.
        _assign(points, (height * width + 15) // 16 * 16, centres, cell, grid, near, label)
        for y in range(height):
            for x in range(width):
                labels[uint64(top + y), uint64(left + x)] = label[uint64(y * width + x)]


@jit
def _slic(start: int, stop: int, images: ndarray, grid: Grid, linear: ndarray, root: ndarray, labels: ndarray) -> None:
    lab = np.empty(images.shape[1:], np.uint16)
    for b in range(start, stop):
        _to_lab(images[b], linear, root, grid.lab_unit, lab)
        centres = _cluster(lab, grid)
        _label(lab, centres, grid, labels[b])
        connect(labels[b], centres)


def slic(images: Tensor, grid: Grid) -> Tensor:
    labels = images.new_empty(len(images), *images.shape[2:], dtype=torch.int64)
    linear, root = tables(images.device)
    parallel_for(_slic, len(images), images.numpy(), grid, linear.numpy(), root.numpy(), labels.numpy())
    return labels
