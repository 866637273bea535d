# mypy: allow-untyped-defs
"""Bottleneck edges on CUDA, with one program for each graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["count"])
def grow_kernel(weights, seeds, edges, count, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * count
    j = tl.arange(0, BLOCK)
    seed = tl.load(seeds + first + j, j < count, other=0) != 0
    distance = tl.where(seed, -float("inf"), float("inf")).to(weights.dtype.element_ty)
    waiting = distance
    edge = tl.full([BLOCK], -1, tl.int64)
    for _ in range(count):
        reach, node = tl.min(waiting, axis=0, return_indices=True)
        weight = tl.load(weights + (first + node) * count + j, j < count, other=float("inf"))
        closer = (weight < distance) & (reach < distance)
        inherited = tl.max(tl.where(j == node, edge, -1))
        edge = tl.where(closer, tl.where(weight >= reach, node.to(tl.int64) * count + j, inherited), edge)
        distance = tl.where(closer, tl.maximum(weight, reach), distance)
        waiting = tl.where(closer, distance, tl.where(j == node, float("inf"), waiting))
    tl.store(edges + first + j, edge, j < count)


def bottleneck_edges(weights: Tensor, seeds: Tensor) -> Tensor:
    edges = torch.empty_like(seeds, dtype=torch.int64)
    block = max(32, triton.next_power_of_2(seeds.shape[1]))
    # Within one warp, the two reductions of each step need no barrier.
    warps = min(max(block // 256, 1), 16)
    grow_kernel[(len(seeds),)](weights, seeds.view(torch.uint8), edges, seeds.shape[1], block, num_warps=warps)
    return edges
