"""A Gaussian mixture's sufficient statistics on the CPU, from the few components that matter to each row."""

import torch
from torch import Tensor

# Longer sums would lose too much in float32.
_ROWS_PER_SUM = 16_384


@torch.library.custom_op("ssnet_torch::sparse_statistics", mutates_args=(), device_types="cpu")
def sparse_statistics(
    x: Tensor,
    regions: Tensor,
    num_regions: int,
    means: Tensor,
    center: Tensor,
    weight: Tensor,
    bias: Tensor,
    min_posterior: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """:func:`ssnet_torch.functional.mixture.mixture_statistics` in float32, without gradients.

    ``regions`` is ``(B, P, N)``: P partitions, whose labels share the range ``num_regions``.
    """
    from ssnet_torch.kernels.mixture_numba import accumulate
    from ssnet_torch.kernels.scores_numba import pack
    from ssnet_torch.kernels.threads import parallel_for

    inputs = [part.detach().contiguous().numpy() for part in (x, regions, means, center)]
    if inputs[1].max(initial=-1) >= num_regions:
        raise ValueError(f"Got the region {inputs[1].max()}, but only {num_regions} regions: raise num_regions.")
    batch, length, _ = x.shape
    pieces = max(-(-torch.get_num_threads() // max(batch, 1)), -(-length // _ROWS_PER_SUM))
    counts = x.new_zeros(batch, pieces, num_regions, len(means))
    sums = x.new_zeros(batch, pieces, num_regions, 2, *means.shape)
    likelihood = x.new_zeros(batch, pieces, dtype=torch.float64)
    if batch:
        outputs = [part.flatten(0, 1).numpy() for part in (counts, sums, likelihood)]
        panels = pack(weight.detach().numpy(), bias.detach().numpy())
        parallel_for(accumulate, batch * pieces, *inputs, panels, min_posterior, *outputs)
    return counts.sum(1), sums.sum(1), likelihood.sum(1).float()


@sparse_statistics.register_fake
def _(x: Tensor, regions: Tensor, num_regions: int, means: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    batch = x.shape[0]
    counts = x.new_empty(batch, num_regions, means.shape[0])
    return counts, x.new_empty(batch, num_regions, 2, *means.shape), x.new_empty(batch)
