"""Learn a mixture of Gaussians with diagonal covariances."""

import math

import torch
from torch import Tensor

from ssnet_torch.functional.codebooks.assignment import nearest_codewords
from ssnet_torch.functional.codebooks.codes import whole_images
from ssnet_torch.functional.codebooks.kmeans import kmeans
from ssnet_torch.functional.codebooks.mixture import NEGLIGIBLE
from ssnet_torch.functional.codebooks.statistics import mixture_statistics
from ssnet_torch.functional.regions.pooling import label_sums


def gaussian_mixture(
    rows: Tensor,
    num_components: int,
    generator: torch.Generator,
    *,
    iterations: int = 100,
    tolerance: float = 5e-5,
    variance_floor: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Fit ``(K, C)`` means and variances and ``(K,)`` priors to ``(n, C)`` rows, by EM from a k-means start.

    Args:
        rows: ``(n, C)``.
        num_components: K.
        generator: Seeds the start.
        iterations: The most steps of EM.
        tolerance: It stops once a step gains less than this in log likelihood for each row and feature.
        variance_floor: The least variance. It shrinks with the rows' mean variance where that is under 1.

    Example:
        >>> gaussian_mixture(torch.tensor([[0.0], [4.0]]), 1, torch.Generator())
        (tensor([[2.]]), tensor([[4.]]), tensor([1.]))
    """
    offset = rows.mean(0)
    rows = rows - offset
    spread = float(rows.square().mean())
    floor = variance_floor * min(spread or 1.0, 1.0)

    means = kmeans(rows, num_components, generator, iterations=10)
    labels = nearest_codewords(rows, means)[:, 0]
    residuals = rows - means[labels]
    counts = labels.bincount(minlength=num_components).to(rows.dtype)
    sums = torch.stack([label_sums(part, labels, num_components) for part in (residuals, residuals.square())])
    mixture = _maximize(means, counts, sums, floor)

    # The CPU's kernel sums true residuals. CUDA expands their squares, which narrow Gaussians need float64 for.
    dtype = torch.float64 if rows.is_cuda else rows.dtype
    chunks = rows[None].split(max(1, 2**24 // max(num_components, rows.shape[1])), dim=1)
    previous = -math.inf
    for _ in range(iterations):
        parts = [mixture_statistics(chunk.to(dtype), *mixture, whole_images(chunk, None)) for chunk in chunks]
        counts, sums, total = (torch.cat(part).sum(0).to(rows.dtype) for part in zip(*parts, strict=True))
        mixture = _maximize(mixture[0], counts[0], sums[0], floor)
        likelihood = float(total) / rows.numel()
        if abs(likelihood - previous) < tolerance:
            break
        previous = likelihood
    return mixture[0] + offset, mixture[1], mixture[2]


def _maximize(means: Tensor, counts: Tensor, sums: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mixture that best explains statistics taken about ``means``. A component with no rows is ignored."""
    counts = counts.clamp(min=0.01 * NEGLIGIBLE)
    shift, squares = sums / counts[:, None]
    return means + shift, (squares - shift.square()).clamp(min=floor), counts / counts.sum()
