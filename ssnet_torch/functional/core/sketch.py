"""Narrow wide descriptors without a dense projection matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision


@full_precision
def count_sketch(x: Tensor, order: Tensor, signs: Tensor, out_features: int) -> Tensor:
    """Count sketch of ``(B, C)`` vectors: permute, flip signs, and sum into F buckets.

    With a random order and random signs, dot products are kept on average.

    Args:
        x: ``(B, C)``.
        order: ``(C,)`` int64, a permutation. Entry ``order[i]`` goes to bucket ``i % F``.
        signs: ``(C,)`` of 1 and -1, in that order.
        out_features: F.

    Example:
        >>> count_sketch(torch.tensor([[1.0, 20.0, 300.0]]), torch.tensor([2, 0, 1]), torch.tensor([1, 1, -1]), 2)
        tensor([[280.,   1.]])
    """
    width = len(order)
    if x.ndim != 2 or x.shape[1] != width:
        raise ValueError(f"Expected vectors of shape (B, {width}), got {tuple(x.shape)}.")
    if x.is_cpu:
        buckets = torch.empty_like(order).scatter(0, order, torch.arange(width, device=x.device) % out_features)
        signed = x * torch.empty_like(signs).scatter(0, order, signs).to(x.dtype)
        return x.new_zeros(x.shape[0], out_features).scatter_add(1, buckets.expand_as(x), signed)
    # Equal buckets make the sum a plain reduction, which unlike a scatter is deterministic on a GPU.
    signed = F.pad(torch.gather(x, 1, order.expand_as(x)) * signs, (0, -width % out_features))
    return signed.unflatten(1, (signed.shape[1] // out_features, out_features)).sum(1)
