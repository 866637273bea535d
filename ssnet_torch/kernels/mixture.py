"""A Gaussian mixture's sufficient statistics on the CPU, from the few components that matter to each row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Longer sums would lose too much in float32.
_ROWS_PER_SUM = 16_384


def _pieces(x: Tensor) -> int:
    """Into how many tasks each image's rows are cut."""
    return max(-(-torch.get_num_threads() // max(len(x), 1)), -(-x.shape[1] // _ROWS_PER_SUM))


def _padded(x: Tensor) -> Tensor:
    """Rows of whole vectors, on any CPU."""
    return F.pad(x, (0, -x.shape[-1] % 16))


def _run(loop: str, x: Tensor, regions: Tensor, center: Tensor, *others: Any) -> None:
    from ssnet_torch.kernels import mixture_numba
    from ssnet_torch.kernels.threads import arrays, parallel_for

    if tasks := len(x) * _pieces(x):
        inputs = arrays(x, regions, center, *others[:3])
        parallel_for(getattr(mixture_numba, loop), tasks, inputs, *others[3:])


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
    shape, means = (len(x), _pieces(x)), _padded(means - center)
    counts = x.new_zeros(*shape, num_regions, len(means))
    sums, likelihood = x.new_zeros(*counts.shape, 2, means.shape[1]), x.new_zeros(shape, dtype=torch.float64)
    outputs = (part.flatten(0, 1) for part in (counts, sums, likelihood))
    _run("accumulate", x, regions, center, means, _padded(weight), min_posterior, *outputs)
    likelihood = likelihood.sum(1).float()
    sums = sums[..., : x.shape[2]].transpose(3, 4).sum(1).add_((likelihood - likelihood).view(-1, 1, 1, 1, 1))
    return counts.sum(1), sums.contiguous(), likelihood


@torch.library.custom_op("ssnet_torch::sparse_statistics_backward", mutates_args=(), device_types="cpu")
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
    model, upstream = (_padded(means - center), _padded(weight)), (grad_counts, _padded(grad_sums.transpose(2, 3)))
    grads = x.new_zeros(*x.shape[:2], model[0].shape[1]), x.new_zeros(len(x) * _pieces(x), *model[1].shape)
    _run("differentiate", x, regions, center, *model, min_posterior, *upstream, *grads)
    return grads[0][..., : x.shape[2]], grads[1][..., : weight.shape[1]].sum(0)


@sparse_statistics.register_fake
def _(x: Tensor, regions: Tensor, num_regions: int, means: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    batch = x.shape[0]
    counts = x.new_empty(batch, num_regions, means.shape[0])
    return counts, x.new_empty(batch, num_regions, 2, *means.shape), x.new_empty(batch)
