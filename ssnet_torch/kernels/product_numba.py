"""The CPU loop of :mod:`ssnet_torch.kernels.product`."""

import numpy as np
import torch
from torch import Tensor

from ssnet_torch.kernels.threads import jit, parallel_for
from ssnet_torch.kernels.tiles_numba import (
    PANEL,
    TILE,
    View,
    copy_vector,
    shifted,
    tile,
    transpose_square,
    transposed,
    view,
)
from ssnet_torch.kernels.vectors_numba import VECTOR

# So many rows of so many bytes of the right factor stay in the second-level cache.
DEPTH, BLOCK = 384, 1024
_LIKE = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0, np.float64)}
# A batch of matrices: the bytes from one to the next, and then the view of the first.
Stack = tuple[int, int, int, int]


@jit
def _item(stack: Stack, index: int) -> View:
    return stack[1] + index * stack[0], stack[2], stack[3]


@jit
def _pack(like: np.ndarray, panel: View, b: View, depth: int, columns: int) -> None:
    lanes = VECTOR // like.itemsize
    if b[2] == like.itemsize:
        for k in range(depth):
            for j in range(0, columns, lanes):
                copy_vector(like, shifted(panel, k, j), shifted(b, k, j), columns - j)
    else:
        for j in range(0, columns, lanes):
            for k in range(0, depth, lanes):
                transpose_square(like, shifted(panel, k, j), shifted(transposed(b), j, k), columns - j, depth - k)


@jit
def _multiply(
    start: int, stop: int, like: np.ndarray, out: Stack, base: Stack, a: Stack, b: Stack, sizes: tuple[int, ...]
) -> None:
    """Each task is one tile's rows, in one block of one result's columns. A result sums ``terms`` products."""
    terms, m, k, n = sizes
    size, tiles, lanes = like.itemsize, -(-m // TILE), VECTOR // like.itemsize
    block, depth = BLOCK // size, -(-k // -(-k // DEPTH))
    room = np.empty(BLOCK * (depth + lanes) + VECTOR, np.uint8)
    for part in range(start // tiles, -(-stop // tiles)):
        # Numba frees an array after the last use of its name, so that must be inside the loop.
        aligned = -(-np.int64(room.ctypes.data) // VECTOR) * VECTOR
        result, left = divmod(part, -(-n // block))
        left, right = left * block, min(n, (left + 1) * block)
        # Panels of even widths leave none so narrow that its sums wait for each other.
        width = -(-(right - left) // (lanes * -(-(right - left) * size // PANEL))) * lanes
        panels, before = (aligned, width * size, size), _item(base, result)
        for term in range(result * terms, (result + 1) * terms):
            for first in range(0, k, depth):
                count = min(depth, k - first)
                for place, j in enumerate(range(left, right, width)):
                    panel = shifted(panels, place * (depth + lanes), 0)
                    _pack(like, panel, shifted(_item(b, term), first, j), count, min(width, right - j))
                for i in range(max(start - part * tiles, 0) * TILE, min((stop - part * tiles) * TILE, m), TILE):
                    rows = shifted(_item(a, term), i, first)
                    for place, j in enumerate(range(left, right, width)):
                        target, panel = shifted(_item(out, result), i, j), shifted(panels, place * (depth + lanes), 0)
                        tile(like, target, shifted(before, i, j), rows, panel, m - i, count, min(width, right - j))
                before = _item(out, result)


@jit
def _tasks(like: np.ndarray, m: int, n: int) -> int:
    return -(-n * like.itemsize // BLOCK) * -(-m // TILE)


@jit
def add_product(out: np.ndarray, a: np.ndarray, b: np.ndarray, n: int) -> None:
    """``out += a @ b`` in the first n columns, on this thread. Arguments, unlike their views, outlive the call."""
    m, stack = len(out), (0, *view(out))
    _multiply(0, _tasks(out, m, n), out, stack, stack, (0, *view(a)), (0, *view(b)), (1, m, len(b), n))


def multiply(out: Tensor, base: Tensor, a: Tensor, b: Tensor) -> None:
    """``out = base + a @ b``, summed over the batch if the contiguous ``out`` has none."""
    batch = out.shape[:-2] or a.shape[:-2]
    if b.ndim == 2 and base.ndim == 1 and a.is_contiguous():
        out, a, batch = out.flatten(0, -2), a.flatten(0, -2), torch.Size()
    base = base.expand(*base.shape[:-1], out.shape[-1])
    base, b = base if base.stride(-1) == 1 else base.contiguous(), b if 1 in b.stride()[-2:] else b.contiguous()
    parts = [out, base.expand_as(out), *(x.expand(*batch, -1, -1) for x in (a, b))]
    parts = [x.reshape(-1, *x.shape[-2:]) for x in parts]
    size, (results, m, n), (count, _, k) = out.element_size(), parts[0].shape, parts[2].shape
    stacks = [(x.stride(0) * size, x.data_ptr(), x.stride(1) * size, x.stride(2) * size) for x in parts]
    like = _LIKE[out.dtype]
    parallel_for(_multiply, results * _tasks(like, m, n), like, *stacks, (count // results, m, k, n))
