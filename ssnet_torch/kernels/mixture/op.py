"""A Gaussian mixture's sufficient statistics on the CPU, from the few components that matter to each row."""

import torch
from torch import Tensor

# So many scores at a time stay in the cache.
_SCORES = 2**19
# Longer sums would lose too much in float32.
_ROWS_PER_SUM = 16_384


def sparse_statistics(
    x: Tensor, regions: Tensor, num_regions: int, means: Tensor, center: Tensor, weight: Tensor, min_posterior: float
) -> tuple[Tensor, Tensor, Tensor]:
    """:func:`~ssnet_torch.functional.codebooks.statistics.mixture_statistics` in float32, with no gradient.

    ``regions`` is ``(B, P, N)``: P partitions, whose labels share the range ``num_regions``. With ``y = x - center``,
    the log densities are ``cat([y, y * y, 1]) @ weight.T``.
    """
    from ssnet_torch.kernels.mixture.cpu import accumulate
    from ssnet_torch.kernels.threads import parallel_for

    if (last := regions.numpy().max(initial=-1)) >= num_regions:
        raise ValueError(f"Got the region {last}, but only {num_regions} regions: raise num_regions.")
    batch, length, width = x.shape
    pieces = max(-(-torch.get_num_threads() // max(batch, 1)), -(-length // _ROWS_PER_SUM))
    counts = x.new_zeros(batch, pieces, num_regions, len(means))
    sums = x.new_zeros(batch, pieces, num_regions, 2, *means.shape)
    likelihood = x.new_zeros(batch, pieces, dtype=torch.float64)
    linear, quadratic, bias = weight.T.split([width, width, 1])
    step = max(64, _SCORES // max(batch * len(means), 1))
    for rows, labels in zip(x.split(step, 1), regions.split(step, 2), strict=True):
        y = (rows - center).flatten(0, 1)
        scores = torch.addmm(bias, y, linear).addmm_(y.square_(), quadratic).view(*rows.shape[:2], len(means))
        inputs = rows, labels, scores, scores.amax(2), means, min_posterior
        parallel_for(accumulate, batch * pieces, *inputs, counts, sums, likelihood)
    likelihood = likelihood.sum(1).float()
    # A row with NaN or inf has no posteriors, and shows only in its image's likelihood.
    return counts.sum(1), sums.sum(1).add_((likelihood - likelihood).view(-1, 1, 1, 1, 1)), likelihood
