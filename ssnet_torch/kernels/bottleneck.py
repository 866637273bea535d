"""Find each node's bottleneck edge by growing a minimum spanning forest from the seeds (Prim's algorithm)."""

import torch
from torch import Tensor


@torch.library.custom_op("ssnet_torch::bottleneck_edges", mutates_args=())
def bottleneck_edges(weights: Tensor, seeds: Tensor) -> Tensor:
    """``(B, R)`` positions in the flattened ``(B, R, R)`` weights of the heaviest edge on the best path from a seed.

    The position is -1 for a seed, and for a node that no seed reaches.
    """
    from ssnet_torch.kernels import bottleneck_numba

    return bottleneck_numba.bottleneck_edges(weights.cpu().contiguous(), seeds.cpu().contiguous()).to(weights.device)


@bottleneck_edges.register_kernel("cuda")
def _(weights: Tensor, seeds: Tensor) -> Tensor:
    from ssnet_torch.kernels import bottleneck_triton

    with torch.cuda.device(weights.device):
        return bottleneck_triton.bottleneck_edges(weights.contiguous(), seeds.contiguous())


@bottleneck_edges.register_fake
def _(weights: Tensor, seeds: Tensor) -> Tensor:
    return seeds.new_empty(seeds.shape, dtype=torch.int64)
