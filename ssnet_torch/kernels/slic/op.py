"""SLIC as an operator: k-means on a fixed sample of each grid cell, one pass over all pixels, then connectivity.

Every step is in integers, so no order of summation can change a label, and the CPU and CUDA agree exactly.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ssnet_torch.kernels.operators import operator, run_loops

ITERATIONS = 8
# Sample i of a cell lies i / SAMPLES of the way down and (i * LATTICE % SAMPLES) / SAMPLES of the way across.
SAMPLES, LATTICE = 64, 19


class Grid(NamedTuple):
    """The cells that clusters start from, and the integer units in which distances are measured.

    Attributes:
        lab_unit: The length of one Lab unit.
        pixel_unit: The length of 2^16 pixels.
    """

    rows: int
    cols: int
    lab_unit: int
    pixel_unit: int


def plan_grid(height: int, width: int, num_segments: int, compactness: float) -> Grid:
    """At most ``num_segments`` nearly square cells, with units so small that squared distances stay under 2^30."""
    rows = max(1, min(round(math.sqrt(num_segments * height / width)), height, num_segments))
    cols = min(num_segments // rows, width)
    lab_unit = max(1, min(100, int(4096 / compactness)))
    cell_side = min(4096, compactness * lab_unit)
    return Grid(rows, cols, lab_unit, round(2**16 * cell_side / max(height / rows, width / cols)))


@operator
def slic(images: Tensor, num_segments: int, compactness: float) -> Tensor:
    """``(B, H, W)`` labels of ``(B, 3, H, W)`` float32 images."""
    grid = plan_grid(images.shape[2], images.shape[3], num_segments, compactness)
    return run_loops("slic", "slic", images.contiguous(), grid)


@operator
def fast_slic(images: Tensor, num_segments: int, compactness: float) -> Tensor:
    """The same from the fast-slic package, which runs on the CPU."""
    from ssnet_torch.kernels.slic import fast

    return fast.slic(images, num_segments, compactness).to(images.device)


@slic.register_fake
@fast_slic.register_fake
def _(images: Tensor, num_segments: int, compactness: float) -> Tensor:
    return images.new_empty(images.shape[0], *images.shape[2:], dtype=torch.int64)
