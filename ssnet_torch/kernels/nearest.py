"""Find each row's nearest codewords without holding all the distances."""

import torch
from torch import Tensor


def nearest_form(codebook: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Nearer codewords score higher in ``(x - center) @ weight.T + bias``. Centring keeps a large offset harmless."""
    center = codebook.detach().mean(0)
    weight = codebook - center
    return center, weight, -0.5 * weight.square().sum(1)


def nearest_in_torch(x: Tensor, codebook: Tensor, count: int) -> Tensor:
    """``(M, count)`` indices into a ``(K, C)`` codebook for ``(M, C)`` rows, nearest first."""
    center, weight, bias = nearest_form(codebook)
    chunks = x.split(max(1, 2**24 // len(codebook)))
    return torch.cat([torch.addmm(bias, chunk - center, weight.T).topk(count).indices for chunk in chunks])


nearest = torch.library.custom_op("ssnet_torch::nearest", nearest_in_torch, mutates_args=())


@nearest.register_kernel("cpu")
def _(x: Tensor, codebook: Tensor, count: int) -> Tensor:
    if x.dtype != torch.float32:
        return nearest_in_torch(x, codebook, count)
    from ssnet_torch.kernels.nearest_numba import best_scores
    from ssnet_torch.kernels.threads import parallel_for

    out = torch.empty(len(x), count, dtype=torch.int64)
    parallel_for(best_scores, len(x), x, *nearest_form(codebook.detach()), out)
    return out


@nearest.register_fake
def _(x: Tensor, codebook: Tensor, count: int) -> Tensor:
    return x.new_empty(x.shape[0], count, dtype=torch.int64)
