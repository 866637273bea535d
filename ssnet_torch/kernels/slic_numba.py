"""SLIC on the CPU. A point is (L, a, b, y, x), and chooses among the clusters of the 3 x 3 cells around its own."""

import numpy as np
import torch
from numpy import int32, ndarray, uint32
from torch import Tensor

from ssnet_torch.kernels.connectivity_numba import connect
from ssnet_torch.kernels.lab import LEVELS, TO_XYZ, tables
from ssnet_torch.kernels.slic import ITERATIONS, LATTICE, SAMPLES, Grid
from ssnet_torch.kernels.threads import jit, parallel_for


@jit
def _to_lab(rgb: ndarray, points: ndarray, count: int, linear: ndarray, root: ndarray, unit: int) -> None:
    """Fill the colours of ``(5, n)`` points from ``(3, n)`` sRGB, shifted so that none is negative."""
    for c in range(3):
        for i in range(count):
            value = rgb[c, i] if rgb[c, i] > 0 else np.float32(0)
            value = value if value < 1 else np.float32(1)
            points[c, i] = (int32(value * np.float32(2 * LEVELS)) + 1) >> 1
    for i in range(count):
        r, g, b = linear[uint32(points[0, i])], linear[uint32(points[1, i])], linear[uint32(points[2, i])]
        for c in range(3):
            points[c, i] = root[uint32((TO_XYZ[c][0] * r + TO_XYZ[c][1] * g + TO_XYZ[c][2] * b + 2**14) >> 15)]
    for i in range(count):
        x, y, z = points[0, i], points[1, i], points[2, i]
        points[0, i] = int32(unit * 116 * y) >> 14
        points[1, i] = int32(unit * (500 * (x - y) + 2**21)) >> 14
        points[2, i] = int32(unit * (200 * (y - z) + 2**21)) >> 14


@jit
def _assign(
    points: ndarray, count: int, centres: ndarray, cell: int, grid: Grid, best: ndarray, label: ndarray
) -> None:
    """Label the first ``count`` of a cell's ``(5, n)`` points. A centre is a point followed by its cluster's size."""
    row, col = divmod(cell, grid.cols)
    for i in range(count):
        best[i] = 2**31 - 1
    for r in range(max(row - 1, 0), min(row + 2, grid.rows)):
        for k in range(r * grid.cols + max(col - 1, 0), r * grid.cols + min(col + 2, grid.cols)):
            if centres[k, 5] == 0:
                continue
            c0, c1, c2, c3, c4 = centres[k, 0], centres[k, 1], centres[k, 2], centres[k, 3], centres[k, 4]
            for i in range(count):
                d0, d1, d2 = points[0, i] - c0, points[1, i] - c1, points[2, i] - c2
                d3, d4 = points[3, i] - c3, points[4, i] - c4
                # The cast lets the compiler work in 32-bit lanes.
                distance = int32(d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3 + d4 * d4)
                old, nearest = best[i], label[i]
                label[i] = int32(k) if distance < old else nearest
                best[i] = min(distance, old)


@jit
def _bounds(cell: int, grid: Grid, height: int, width: int) -> tuple[int, int, int, int]:
    """A cell's top, left, height and width."""
    row, col = divmod(cell, grid.cols)
    top, left = row * height // grid.rows, col * width // grid.cols
    return top, left, (row + 1) * height // grid.rows - top, (col + 1) * width // grid.cols - left


@jit
def _cluster(image: ndarray, grid: Grid, linear: ndarray, root: ndarray) -> ndarray:
    cells = grid.rows * grid.cols
    points, rgb = np.empty((cells, 5, SAMPLES), int32), np.empty((3, SAMPLES), np.float32)
    for cell in range(cells):
        top, left, height, width = _bounds(cell, grid, image.shape[1], image.shape[2])
        for i in range(SAMPLES):
            y = top + (2 * i + 1) * height // (2 * SAMPLES)
            x = left + (2 * (i * LATTICE % SAMPLES) + 1) * width // (2 * SAMPLES)
            points[cell, 3, i], points[cell, 4, i] = y * grid.pixel_unit >> 16, x * grid.pixel_unit >> 16
            for c in range(3):
                rgb[c, i] = image[c, y, x]
        _to_lab(rgb, points[cell], SAMPLES, linear, root, grid.lab_unit)

    best, label, centres = np.empty(SAMPLES, int32), np.empty(SAMPLES, int32), np.empty((cells, 6), int32)
    for step in range(ITERATIONS):
        sums = np.zeros((cells, 6), np.int64)
        for cell in range(cells):
            if step == 0:
                label[:] = cell
            else:
                _assign(points[cell], SAMPLES, centres, cell, grid, best, label)
            for i in range(SAMPLES):
                k = uint32(label[i])
                for c in range(5):
                    sums[k, c] += points[cell, c, i]
                sums[k, 5] += 1
        for cell in range(cells):
            centres[cell, 5] = sums[cell, 5]
            for c in range(5):
                centres[cell, c] = sums[cell, c] // max(sums[cell, 5], 1)
    return centres


@jit
def _label(image: ndarray, centres: ndarray, grid: Grid, linear: ndarray, root: ndarray, labels: ndarray) -> None:
    room = (image.shape[1] // grid.rows + 1) * (image.shape[2] // grid.cols + 1) + 64
    points, rgb = np.zeros((5, room), int32), np.zeros((3, room), np.float32)
    best, label = np.empty(room, int32), np.empty(room, int32)
    for cell in range(grid.rows * grid.cols):
        top, left, height, width = _bounds(cell, grid, image.shape[1], image.shape[2])
        # Unsigned indices spare Numba's test for negative ones.
        for y in range(height):
            for x in range(width):
                i, v, u = np.uint64(y * width + x), np.uint64(top + y), np.uint64(left + x)
                rgb[0, i], rgb[1, i], rgb[2, i] = image[0, v, u], image[1, v, u], image[2, v, u]
                points[3, i], points[4, i] = (top + y) * grid.pixel_unit >> 16, (left + x) * grid.pixel_unit >> 16
        # Whole vectors are quicker than a scalar tail.
        count = (height * width + 63) // 64 * 64
        _to_lab(rgb, points, count, linear, root, grid.lab_unit)
        _assign(points, count, centres, cell, grid, best, label)
        for y in range(height):
            for x in range(width):
                labels[np.uint64(top + y), np.uint64(left + x)] = label[np.uint64(y * width + x)]


@jit
def _slic(start: int, stop: int, images: ndarray, grid: Grid, linear: ndarray, root: ndarray, labels: ndarray) -> None:
    for b in range(start, stop):
        centres = _cluster(images[b], grid, linear, root)
        _label(images[b], centres, grid, linear, root, labels[b])
        connect(labels[b], centres)


def slic(images: Tensor, grid: Grid) -> Tensor:
    labels = images.new_empty(len(images), *images.shape[2:], dtype=torch.int64)
    linear, root = tables(images.device)
    parallel_for(_slic, len(images), images.numpy(), grid, linear.numpy(), root.numpy(), labels.numpy())
    return labels
