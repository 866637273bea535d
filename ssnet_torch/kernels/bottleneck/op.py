"""Find each node's bottleneck edge by growing a minimum spanning forest from the seeds (Prim's algorithm)."""

import torch
from torch import Tensor

from ssnet_torch.kernels.operators import operator, run_loops


@operator
def bottleneck_edges(weights: Tensor, seeds: Tensor) -> Tensor:
    """``(B, R)`` positions in the flattened ``(B, R, R)`` weights of the heaviest edge on the best path from a seed.

    The position is -1 for a seed, and for a node that no seed reaches.
    """
    return run_loops("bottleneck", "bottleneck_edges", weights.contiguous(), seeds.contiguous())


@bottleneck_edges.register_fake
def _(weights: Tensor, seeds: Tensor) -> Tensor:
    return seeds.new_empty(seeds.shape, dtype=torch.int64)
