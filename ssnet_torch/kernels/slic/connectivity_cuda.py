# mypy: allow-untyped-defs
"""Make each label one 4-connected piece on CUDA, by the rules of connectivity_cpu.py, with a union-find of pixels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 256
NO_CHOICE = tl.constexpr(2**63 - 1)


@triton.jit
def pixel_block(area, BLOCK: tl.constexpr):
    """This program's image, its flat positions in that image, and which of them exist."""
    blocks = tl.cdiv(area, BLOCK)
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), i, i < area


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _winner(largest):
    """The piece in a key of size and piece. It is stored reversed, so that the first of equal pieces wins."""
    return 2**31 - 1 - tl.load(largest).to(tl.int32)


@triton.jit
def _unite(parent, a, b, active):
    """Hang the later node under the earlier. If it had a parent already, unite that with the earlier in turn."""
    while tl.max(active.to(tl.int32)) > 0:
        later, b = tl.maximum(a, b), tl.minimum(a, b)
        a = tl.atomic_min(parent + later, b, active, sem="relaxed")
        active = active & (a != later) & (a != b)


@triton.jit(do_not_specialize=["area", "width"])
def runs_kernel(labels, parent, length, size, choice, area, width, BLOCK: tl.constexpr):
    """Point each pixel at the start of its run within the block, and leave the run's length at its end."""
    image, i, valid = pixel_block(area, BLOCK)
    at = image * area + i
    label = tl.load(labels + at, valid)
    left = tl.load(labels + at - 1, valid & (i % width > 0) & (i % BLOCK > 0), other=-1)
    right = tl.load(labels + at + 1, valid & ((i + 1) % width > 0) & ((i + 1) % BLOCK > 0), other=-1)
    start = tl.associative_scan(tl.where(left != label, i, 0), 0, _larger)
    tl.store(parent + at, start, valid)
    tl.store(length + at, tl.where(right != label, i - start + 1, 0), valid)
    tl.store(size + at, 0, valid)
    tl.store(choice + at, NO_CHOICE, valid)


@triton.jit(do_not_specialize=["area", "width"])
def unite_kernel(labels, parent, area, width, BLOCK: tl.constexpr):
    """Join runs to those above them, once for each overlap, and across the edges of blocks."""
    image, i, valid = pixel_block(area, BLOCK)
    here = labels + image * area + i
    label = tl.load(here, valid, other=-2)
    left = tl.load(here - 1, valid & (i % width > 0), other=-1) == label
    above = tl.load(here - width, valid & (i >= width), other=-1) == label
    corner = tl.load(here - width - 1, left & above, other=-1) == label
    _unite(parent + image * area, i, i - width, above & ~corner)
    _unite(parent + image * area, i, i - 1, left & (i % BLOCK == 0))


@triton.jit(do_not_specialize=["area", "count"])
def elect_kernel(labels, parent, length, size, largest, area, count, BLOCK: tl.constexpr):
    """Point each pixel at its piece's first, and find the largest piece of each label and of the image."""
    image, i, valid = pixel_block(area, BLOCK)
    at = image * area + i
    piece, up = i, tl.load(parent + at, valid, other=0)
    while tl.max((valid & (up != piece)).to(tl.int32)) > 0:
        piece = up
        up = tl.load(parent + image * area + piece, valid, other=0)
    tl.store(parent + at, piece, valid)

    run = tl.load(length + at, valid, other=0)
    # Whichever run is added last sees the piece's whole size, so the maximum of running totals is exact.
    total = tl.atomic_add(size + image * area + piece, run, run > 0, sem="relaxed") + run
    key = tl.where(run > 0, (total.to(tl.int64) << 32) | (2**31 - 1 - piece), 0)
    largest += image * (count + 1)
    tl.atomic_max(largest + tl.load(labels + at, valid, other=0), key, run > 0, sem="relaxed")
    tl.atomic_max(largest + count, tl.max(key), sem="relaxed")


@triton.jit(do_not_specialize=["area", "width", "count"])
def choose_kernel(labels, parent, largest, colors, choice, area, width, count, BLOCK: tl.constexpr):
    """Let each stray piece choose a neighbour."""
    image, i, valid = pixel_block(area, BLOCK)
    labels, parent = labels + image * area, parent + image * area
    largest, colors = largest + image * (count + 1), colors + image * count * 3
    label, piece = tl.load(labels + i, valid, other=0), tl.load(parent + i, valid, other=0)
    stray = valid & (piece != _winner(largest + label))
    goal = _winner(largest + count)

    best = tl.full([BLOCK], NO_CHOICE, tl.int64)
    for side in tl.static_range(4):
        y = i // width + (side % 2 * 2 - 1) * (side // 2)
        x = i % width + (side % 2 * 2 - 1) * (1 - side // 2)
        touches = stray & (y >= 0) & (y * width < area) & (x >= 0) & (x < width)
        other = tl.load(labels + y * width + x, touches, other=0)
        other_piece = tl.load(parent + y * width + x, touches, other=0)
        cost = tl.zeros([BLOCK], tl.int32)
        for c in tl.static_range(3):
            offset = tl.load(colors + label * 3 + c, touches) - tl.load(colors + other * 3 + c, touches)
            cost += offset * offset
        kept = other_piece == _winner(largest + other)
        cost = tl.where(kept, cost, 2**30 + tl.abs(y - goal // width) + tl.abs(x - goal % width))
        best = tl.where(touches & (other != label), tl.minimum(best, (cost.to(tl.int64) << 32) | other_piece), best)
    tl.atomic_min(choice + image * area + piece, best, best < NO_CHOICE, sem="relaxed")


@triton.jit(do_not_specialize=["area"])
def follow_kernel(labels, parent, choice, out, area, BLOCK: tl.constexpr):
    """Follow the choices to a kept piece, which is one that has made none."""
    image, i, valid = pixel_block(area, BLOCK)
    piece = tl.load(parent + image * area + i, valid, other=0)
    chosen = tl.load(choice + image * area + piece)
    while tl.min(chosen) < NO_CHOICE:
        piece = tl.where(chosen < NO_CHOICE, chosen.to(tl.int32), piece)
        chosen = tl.load(choice + image * area + piece)
    tl.store(out + image * area + i, tl.load(labels + image * area + piece).to(tl.int64), valid)


def connect(labels: Tensor, colors: Tensor) -> Tensor:
    """Repaired int64 labels, from ``(B, H, W)`` labels and their ``(B, R, 3)`` colours, both int32."""
    (batch, height, width), count = labels.shape, colors.shape[1]
    area = height * width
    parent, length, size = (torch.empty_like(labels) for _ in range(3))
    choice, out = (torch.empty_like(labels, dtype=torch.int64) for _ in range(2))
    largest = out.new_zeros(batch, count + 1)
    programs = (batch * triton.cdiv(area, BLOCK),)
    runs_kernel[programs](labels, parent, length, size, choice, area, width, BLOCK)
    unite_kernel[programs](labels, parent, area, width, BLOCK)
    elect_kernel[programs](labels, parent, length, size, largest, area, count, BLOCK)
    choose_kernel[programs](labels, parent, largest, colors, choice, area, width, count, BLOCK)
    follow_kernel[programs](labels, parent, choice, out, area, BLOCK)
    return out
