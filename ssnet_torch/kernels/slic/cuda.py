# mypy: allow-untyped-defs
"""SLIC on CUDA, step for step as in cpu.py. Nothing waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ssnet_torch.kernels.slic import lab
from ssnet_torch.kernels.slic.connectivity_cuda import connect
from ssnet_torch.kernels.slic.op import ITERATIONS, LATTICE, SAMPLES, Grid

LEVELS = tl.constexpr(lab.LEVELS)
(XR, XG, XB), (YR, YG, YB), (ZR, ZG, ZB) = ([tl.constexpr(entry) for entry in row] for row in lab.TO_XYZ)
SIZES = ["height", "width", "rows", "cols", "lab_unit", "pixel_unit"]
BLOCK = 128


@triton.jit
def _light(pixel, linear):
    value = tl.load(pixel)
    value = tl.minimum(tl.where(value > 0, value, 0.0), 1.0)
    return tl.load(linear + (((value * (2 * LEVELS)).to(tl.int32) + 1) >> 1))


@triton.jit
def _points(images, linear, root, image, y, x, height, width, lab_unit, pixel_unit):
    plane = height.to(tl.int64) * width
    pixel = images + image * 3 * plane + y * width + x
    r, g, b = _light(pixel, linear), _light(pixel + plane, linear), _light(pixel + 2 * plane, linear)
    fx = tl.load(root + ((XR * r + XG * g + XB * b + 2**14) >> 15))
    fy = tl.load(root + ((YR * r + YG * g + YB * b + 2**14) >> 15))
    fz = tl.load(root + ((ZR * r + ZG * g + ZB * b + 2**14) >> 15))
    return (
        (lab_unit * 116 * fy) >> 14,
        (lab_unit * (500 * (fx - fy) + 2**21)) >> 14,
        (lab_unit * (200 * (fy - fz) + 2**21)) >> 14,
        ((y * pixel_unit) >> 16).to(tl.int32),
        ((x * pixel_unit) >> 16).to(tl.int32),
    )


@triton.jit
def _bounds(cell, height, width, rows, cols):
    row, col = cell // cols, cell % cols
    top, left = row * height // rows, col * width // cols
    return top, left, (row + 1) * height // rows - top, (col + 1) * width // cols - left


@triton.jit
def _around(cell, rows, cols):
    """The 3 x 3 cells around one, in 16 slots, and which of the slots hold a cell."""
    slot = tl.arange(0, 16)
    row, col = cell // cols + slot // 3 - 1, cell % cols + slot % 3 - 1
    return row * cols + col, (slot < 9) & (row >= 0) & (row < rows) & (col >= 0) & (col < cols)


@triton.jit
def _nearest(points, sums, clusters, inside):
    """The slot of each point's nearest cluster."""
    size = tl.load(sums + clusters * 6 + 5, inside, other=0)
    distance = 0
    for c in tl.static_range(5):
        centre = (tl.load(sums + clusters * 6 + c, inside, other=0) // tl.maximum(size, 1)).to(tl.int32)
        offset = points[c][:, None] - centre[None, :]
        distance = distance + offset * offset
    return tl.argmin(tl.where(size[None, :] > 0, distance, 2**31 - 1), axis=1, tie_break_left=True)


@triton.jit(do_not_specialize=[*SIZES, "step"])
def cluster_kernel(
    images, linear, root, sums, step, height, width, rows, cols, lab_unit, pixel_unit,
    SAMPLES: tl.constexpr, LATTICE: tl.constexpr,
):  # fmt: skip
    """One step of k-means for one cell's samples, from ``sums[step - 1]`` into ``sums[step]``."""
    program = tl.program_id(0).to(tl.int64)
    image, cell = program // (rows * cols), program % (rows * cols)
    top, left, tall, wide = _bounds(cell, height, width, rows, cols)
    i = tl.arange(0, SAMPLES)
    y = top + (2 * i + 1) * tall // (2 * SAMPLES)
    x = left + (2 * (i * LATTICE % SAMPLES) + 1) * wide // (2 * SAMPLES)
    points = _points(images, linear, root, image, y, x, height, width, lab_unit, pixel_unit)

    stride = tl.num_programs(0).to(tl.int64) * 6
    sums += step * stride + (program - cell) * 6
    clusters, inside = _around(cell, rows, cols)
    # The first step has no earlier sums: it reads its own, and ignores them.
    slot = tl.where(step > 0, _nearest(points, sums - tl.minimum(step, 1) * stride, clusters, inside), 4)
    member = slot[:, None] == tl.arange(0, 16)[None, :]
    size = tl.sum(member.to(tl.int32), axis=0)
    tl.atomic_add(sums + clusters * 6 + 5, size.to(tl.int64), size > 0, sem="relaxed")
    for c in tl.static_range(5):
        total = tl.sum(tl.where(member, points[c][:, None].to(tl.int64), 0), axis=0)
        tl.atomic_add(sums + clusters * 6 + c, total, size > 0, sem="relaxed")


@triton.jit(do_not_specialize=[*SIZES, "blocks"])
def label_kernel(
    images, linear, root, sums, labels, colors, blocks, height, width, rows, cols, lab_unit, pixel_unit,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Label one block of a cell's pixels, and note the colour of the cell's cluster."""
    program = tl.program_id(0).to(tl.int64) // blocks
    image, cell = program // (rows * cols), program % (rows * cols)
    top, left, tall, wide = _bounds(cell, height, width, rows, cols)
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    y, x = top + tl.minimum(i // wide, tall - 1), left + i % wide
    points = _points(images, linear, root, image, y, x, height, width, lab_unit, pixel_unit)
    clusters, inside = _around(cell, rows, cols)
    slot = _nearest(points, sums + (program - cell) * 6, clusters, inside)
    label = cell + (slot // 3 - 1) * cols + slot % 3 - 1
    tl.store(labels + (image * height + y) * width + x, label.to(tl.int32), i < tall * wide)

    c = tl.arange(0, 4)
    color = tl.load(sums + program * 6 + c) // tl.maximum(tl.load(sums + program * 6 + 5), 1)
    tl.store(colors + program * 3 + c, color.to(tl.int32), c < 3)


def slic(images: Tensor, grid: Grid) -> Tensor:
    batch, _, height, width = images.shape
    cells, sizes = grid.rows * grid.cols, (height, width, *grid)
    linear, root = lab.tables(images.device)
    sums = images.new_zeros(ITERATIONS, batch, cells, 6, dtype=torch.int64)
    for step in range(ITERATIONS):
        cluster_kernel[(batch * cells,)](images, linear, root, sums, step, *sizes, SAMPLES, LATTICE, num_warps=1)
    labels = images.new_empty(batch, height, width, dtype=torch.int32)
    colors = images.new_empty(batch, cells, 3, dtype=torch.int32)
    blocks = triton.cdiv(triton.cdiv(height, grid.rows) * triton.cdiv(width, grid.cols), BLOCK)
    label_kernel[(batch * cells * blocks,)](
        images, linear, root, sums[-1], labels, colors, blocks, *sizes, BLOCK, num_warps=2
    )
    return connect(labels, colors)
