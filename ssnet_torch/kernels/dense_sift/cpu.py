"""The loops of upright dense SIFT.

Rows of histograms are flat, eight orientations to a pixel, so that both smoothing passes are plain vector loops.
Inner loops run over slices from zero, since an index that might be negative stops Numba from vectorising.
"""

import math

import numpy as np
from numpy import float32, ndarray

from ssnet_torch.kernels.threads import finite, jit

# Least-squares fit of atan(t) / (t * pi / 4) on [0, 1] in powers of t * t, highest first.
_ATAN = np.array([0.00871151, -0.04293885, 0.10161614, -0.16867129, 0.25226931, -0.42422177, 1.27323526], float32)


@jit
def describe_images(
    start: int,
    stop: int,
    images: ndarray,
    mix: ndarray,
    windows: ndarray,
    values: ndarray,
    histograms: ndarray,
    colors: ndarray,
    step: int,
    size: int,
    root: bool,
    min_contrast: float,
) -> None:
    height, width = images.shape[2:]
    rows, columns = (height - 1 - 3 * size) // step + 1, (width - 1 - 3 * size) // step + 1
    # Neighbouring descriptors share cells, whose centres all lie on a lattice of this spacing.
    spacing = math.gcd(step, size)
    plane = np.empty((height, width), float32)
    cells = np.empty((((rows - 1) * step + 3 * size) // spacing + 1, (width - 1) // spacing + 1, 8), float32)
    for b in range(start, stop):
        _mean_colors(images[b], step, 3 * size + 1, columns, colors[b])
        for p in range(len(mix)):
            if not _mix(images[b], mix[p], plane):
                values[b], histograms[b], colors[b] = np.nan, np.nan, np.nan
                break
            _pool(plane, size, spacing, cells)
            _describe(
                cells,
                step // spacing,
                size // spacing,
                columns,
                windows,
                p,
                root,
                min_contrast,
                values[b],
                histograms[b],
            )


@jit
def _mix(image: ndarray, weights: ndarray, plane: ndarray) -> bool:
    """Fill the plane, and say whether it is finite."""
    red, green, blue, out = image[0].ravel(), image[1].ravel(), image[2].ravel(), plane.ravel()
    r, g, b = weights
    total = float32(0)
    for i in range(len(out)):
        value = r * red[i] + g * green[i] + b * blue[i]
        out[i] = value
        total += value
    return finite(total)


@jit
def _mean_colors(image: ndarray, step: int, side: int, columns: int, colors: ndarray) -> None:
    sums = np.empty((3, image.shape[2]), float32)
    for row in range(len(colors) // columns):
        sums[:] = 0
        for channel in range(3):
            for y in range(row * step, row * step + side):
                for x in range(image.shape[2]):
                    sums[channel, x] += image[channel, y, x]
        for column in range(columns):
            r = g = b = float32(0)
            for offset in range(side):
                at = np.uint64(column * step + offset)
                r, g, b = r + sums[0, at], g + sums[1, at], b + sums[2, at]
            n, area = row * columns + column, float32(side * side)
            colors[n, 0], colors[n, 1], colors[n, 2] = r / area, g / area, b / area


@jit
def _orient_row(plane: ndarray, y: int, scratch: ndarray, out: ndarray) -> None:
    """Share each gradient's length between the two nearest of eight orientations."""
    height, width = plane.shape
    row, above, below = plane[y], plane[max(y - 1, 0)], plane[min(y + 1, height - 1)]
    slopes, lengths, turns = scratch[0], scratch[1], scratch[2]
    inner, right = slopes[1:], row[2:]
    for x in range(width - 2):
        inner[x] = float32(0.5) * (right[x] - row[x])
    slopes[0], slopes[-1] = row[1] - row[0], row[-1] - row[-2]
    factor = float32(0.5 if 0 < y < height - 1 else 1)
    for x in range(width):
        dx, dy = slopes[x], factor * (below[x] - above[x])
        t = min(abs(dx), abs(dy)) / max(abs(dx), abs(dy), float32(1e-30))
        square = t * t
        turn = ((_ATAN[0] * square + _ATAN[1]) * square + _ATAN[2]) * square + _ATAN[3]
        turn = t * (((turn * square + _ATAN[4]) * square + _ATAN[5]) * square + _ATAN[6])
        turn = float32(2) - turn if abs(dy) > abs(dx) else turn
        turn = float32(4) - turn if dx < 0 else turn
        turns[x] = float32(8) - turn if dy < 0 else turn
        lengths[x] = np.sqrt(dx * dx + dy * dy)
    for i in range(len(out)):
        out[i] = 0
    for x in range(width):
        lower = np.int32(turns[x])
        share = (turns[x] - float32(lower)) * lengths[x]
        out[8 * x + (lower & 7)] = lengths[x] - share
        out[8 * x + ((lower + 1) & 7)] = share


@jit
def _add_pair(total: ndarray, a: ndarray, b: ndarray, distance: int, size: int) -> None:
    """Add the two taps of a triangular filter that lie at some distance from its centre; distance 0 starts the sum."""
    weight = float32((size - distance) / size**2)
    if distance == 0:
        for i in range(len(total)):
            total[i] = weight * a[i]
    else:
        for i in range(len(total)):
            total[i] += weight * (a[i] + b[i])


@jit
def _pool(plane: ndarray, size: int, spacing: int, cells: ndarray) -> None:
    """Smooth the orientation maps with a triangle, repeating the borders, and keep the lattice's points."""
    height, width = plane.shape
    ring = np.empty((2 * size, 8 * width), float32)
    scratch = np.empty((3, width), float32)
    padded, smooth = np.empty(8 * (width + 2 * size), float32), np.empty(8 * width, float32)
    inner = padded[8 * size : -8 * size]
    done = 0
    for row in range(len(cells)):
        y = row * spacing
        while done < min(y + size, height):
            _orient_row(plane, done, scratch, ring[done % len(ring)])
            done += 1
        for d in range(size):
            _add_pair(inner, ring[max(y - d, 0) % len(ring)], ring[min(y + d, height - 1) % len(ring)], d, size)
        for i in range(8 * size):
            padded[i], padded[8 * (size + width) + i] = inner[i % 8], inner[i % 8 - 8]
        for d in range(size):
            _add_pair(smooth, padded[8 * (size - d) :], padded[8 * (size + d) :], d, size)
        for column in range(cells.shape[1]):
            for t in range(8):
                cells[row, column, t] = smooth[np.uint64(8 * spacing * column + t)]


@jit
def _describe(
    cells: ndarray,
    step: int,
    size: int,
    columns: int,
    windows: ndarray,
    plane: int,
    root: bool,
    min_contrast: float,
    values: ndarray,
    histograms: ndarray,
) -> None:
    """Gather and normalise one plane's descriptors. Here ``step`` and ``size`` count lattice points."""
    window, angle_window = np.repeat(windows[0], 8), np.repeat(windows[1], 8)
    raw, votes = np.empty(128, float32), np.empty(128, float32)
    flat = cells.ravel()
    for n in range(len(values)):
        row, column = n // columns * step, n % columns * step
        for cell in range(16):
            first = 8 * ((row + cell // 4 * size) * cells.shape[1] + column + cell % 4 * size)
            for t in range(8):
                raw[8 * cell + t] = flat[np.uint64(first + t)]
        contrast = energy = float32(0)
        for i in range(128):
            contrast += raw[i]
            votes[i] = raw[i] * angle_window[i]
            raw[i] *= window[i]
            energy += raw[i] * raw[i]
        visible = float32(contrast > 16 * min_contrast and energy > 0)
        if plane == 0:
            for t in range(8):
                total = float32(0)
                for cell in range(16):
                    total += votes[8 * cell + t]
                histograms[n, t] = visible * total
        limit = float32(0.2) * np.sqrt(energy)
        total = energy = float32(0)
        for i in range(128):
            raw[i] = min(raw[i], limit)
            total += raw[i]
            energy += raw[i] * raw[i]
        scale = float32(1) / np.sqrt(total if root else energy) if visible else float32(0)
        for i in range(128):
            values[n, np.uint64(128 * plane + i)] = scale * (np.sqrt(raw[i]) if root else raw[i])
