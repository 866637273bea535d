# mypy: allow-untyped-defs
"""Region sums and contacts on CUDA. Labels out of range are ignored, since checking them would wait for the host."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ssnet_torch.kernels.region_graph.op import gather_graph
from ssnet_torch.kernels.slic.connectivity_cuda import BLOCK, pixel_block


@triton.jit
def _label(pointer, mask, count):
    label = tl.load(pointer, mask, other=-1)
    return tl.where((label >= 0) & (label < count), label, -1)


@triton.jit
def _touch(contacts, a, b, count):
    touching = (a >= 0) & (b >= 0) & (a != b)
    tl.store(contacts + a * count + b, 1, touching)
    tl.store(contacts + b * count + a, 1, touching)


@triton.jit(do_not_specialize=["area", "width", "count"])
def accumulate_kernel(images, labels, sums, contacts, area, width, count, BLOCK: tl.constexpr):
    image, i, valid = pixel_block(area, BLOCK)
    here = labels + image * area + i
    label = _label(here, valid, count)
    before, after = _label(here - 1, valid & (i > 0), count), _label(here + 1, i + 1 < area, count)
    known = label >= 0

    # A run's sum is the difference of two running totals, which takes two atomic adds however long it is.
    starts = known & (before != label) & (i % BLOCK > 0)
    ends = known & ((after != label) | ((i + 1) % BLOCK == 0))
    for c in tl.static_range(4):
        if c < 3:
            value = tl.load(images + (image * 3 + c) * area + i, valid, other=0).to(tl.float64)
        else:
            value = tl.full([BLOCK], 1, tl.float64)
        total = tl.cumsum(value, 0)
        change = tl.where(ends, total, 0.0) - tl.where(starts, total - value, 0.0)
        tl.atomic_add(sums + (image * count + label) * 4 + c, change, starts | ends, sem="relaxed")

    contacts += image * (count + 4) * count
    _touch(contacts, label, tl.where(i % width > 0, before, -1), count)
    _touch(contacts, label, _label(here - width, valid & (i >= width), count), count)
    sides = contacts + count.to(tl.int64) * count + label
    tl.store(sides, 1, known & (i < width))
    tl.store(sides + count, 1, known & (i >= area - width))
    tl.store(sides + 2 * count, 1, known & (i % width == 0))
    tl.store(sides + 3 * count, 1, known & (i % width == width - 1))


def accumulate(images: Tensor, labels: Tensor, sums: Tensor, contacts: Tensor) -> None:
    batch, height, width = labels.shape
    accumulate_kernel[(batch * triton.cdiv(height * width, BLOCK),)](
        images, labels, sums, contacts.view(torch.uint8), height * width, width, sums.shape[1], BLOCK
    )


region_graph = functools.partial(gather_graph, accumulate)
