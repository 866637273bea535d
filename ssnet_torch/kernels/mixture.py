"""A Gaussian mixture's sufficient statistics on the CPU, from the few components that matter to each row."""

import torch
from torch import Tensor

# Longer sums would lose too much in float32.
_ROWS_PER_SUM = 16_384


def _pieces(x: Tensor) -> int:
    """Into how many tasks each image's rows are cut."""
    return max(-(-torch.get_num_threads() // max(len(x), 1)), -(-x.shape[1] // _ROWS_PER_SUM))


def _run(loop: str, inputs: tuple[Tensor, ...], weight: Tensor, min_posterior: float, *rest: Tensor) -> None:
    from ssnet_torch.kernels import mixture_numba
    from ssnet_torch.kernels.scores_numba import pack
    from ssnet_torch.kernels.threads import parallel_for

    if tasks := len(inputs[0]) * _pieces(inputs[0]):
        panels = pack(weight[:, :-1].detach().numpy(), weight[:, -1].detach().numpy())
        parallel_for(getattr(mixture_numba, loop), tasks, *inputs, panels, min_posterior, *rest)


@torch.library.custom_op("ssnet_torch::sparse_statistics", mutates_args=(), device_types="cpu")
def sparse_statistics(
    x: Tensor, regions: Tensor, num_regions: int, means: Tensor, center: Tensor, weight: Tensor, min_posterior: float
) -> tuple[Tensor, Tensor, Tensor]:
    """:func:`ssnet_torch.functional.statistics.mixture_statistics` in float32.

    ``regions`` is ``(B, P, N)``: P partitions, whose labels share the range ``num_regions``. With ``y = x - center``,
    the log densities are ``cat([y, y * y, 1]) @ weight.T``.
    """
    if (last := regions.numpy().max(initial=-1)) >= num_regions:
        raise ValueError(f"Got the region {last}, but only {num_regions} regions: raise num_regions.")
    shape = (len(x), _pieces(x))
    counts, sums = x.new_zeros(*shape, num_regions, len(means)), x.new_zeros(*shape, num_regions, 2, *means.shape)
    likelihood = x.new_zeros(shape, dtype=torch.float64)
    outputs = (part.flatten(0, 1) for part in (counts, sums, likelihood))
    _run("accumulate", (x, regions, means, center), weight, min_posterior, *outputs)
    sums, likelihood = sums.sum(1), likelihood.sum(1).float()
    sums[likelihood.isnan()] = torch.nan
    return counts.sum(1), sums, likelihood


def sparse_statistics_backward(
    grad_counts: Tensor,
    grad_sums: Tensor,
    x: Tensor,
    regions: Tensor,
    means: Tensor,
    center: Tensor,
    weight: Tensor,
    min_posterior: float,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the weight. The posteriors are found again, not stored."""
    grads = x.new_zeros(x.shape), x.new_zeros(len(x) * _pieces(x), *weight.shape)
    _run("differentiate", (x, regions, means, center), weight, min_posterior, weight, grad_counts, grad_sums, *grads)
    return grads[0], grads[1].sum(0)


@sparse_statistics.register_fake
def _(x: Tensor, regions: Tensor, num_regions: int, means: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    batch = x.shape[0]
    counts = x.new_empty(batch, num_regions, means.shape[0])
    return counts, x.new_empty(batch, num_regions, 2, *means.shape), x.new_empty(batch)
