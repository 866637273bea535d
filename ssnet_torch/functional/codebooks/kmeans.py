"""Learn a codebook by k-means."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.codebooks.assignment import nearest_codewords
from ssnet_torch.functional.codebooks.mixture import posteriors
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.functional.regions.pooling import label_sums


def check_sample(rows: Tensor, num_codewords: int) -> None:
    """Raise unless there is a row for each codeword."""
    if len(rows) < num_codewords:
        raise ValueError(
            f"Cannot learn {num_codewords} codewords from {len(rows)} rows: use more data or fewer codewords."
        )


def kmeans(
    rows: Tensor, num_codewords: int, generator: torch.Generator, *, iterations: int = 100, tolerance: float = 1e-4
) -> Tensor:
    """``(K, C)`` centres of ``(n, C)`` rows, by Lloyd's algorithm from a greedy k-means++ start.

    It stops once a step lowers the squared error by less than the fraction ``tolerance``.

    Example:
        >>> kmeans(torch.tensor([[0.0], [2.0], [9.0]]), 2, torch.Generator()).flatten().sort().values
        tensor([1., 9.])
    """
    check_sample(rows, num_codewords)
    offset = rows.mean(0)
    rows = rows - offset
    # Lloyd's steps cannot move a centre from one cluster to another. Starting with spare ones leaves none uncovered.
    centers = _seed(rows, min(len(rows), num_codewords + num_codewords // 4 + 2), generator)
    centers = _merge(*_lloyd(rows, centers, 3, tolerance), num_codewords)
    return _lloyd(rows, centers, iterations, tolerance)[0] + offset


def _lloyd(rows: Tensor, centers: Tensor, iterations: int, tolerance: float) -> tuple[Tensor, Tensor]:
    """Improved centres of centred rows, and the sizes of their clusters."""
    total = torch.linalg.vector_norm(rows, dim=1).square().sum()
    counts = torch.ones_like(centers[:, 0])
    for _ in range(iterations):
        labels = nearest_codewords(rows, centers)[:, 0]
        counts = labels.bincount(minlength=len(centers)).to(rows.dtype)
        moved = label_sums(rows, labels, len(centers)) / counts.clamp(min=1)[:, None]
        empty = counts == 0
        if empty.any():
            misfit = torch.linalg.vector_norm(rows - moved[labels], dim=1)
            moved[empty] = rows[misfit.topk(int(empty.sum())).indices]
        gain, error = counts @ (moved - centers).square().sum(1), total - counts @ moved.square().sum(1)
        centers = moved
        if gain <= tolerance * error.clamp(min=1e-6 * total):
            break
    return centers, counts


def _merge(centers: Tensor, counts: Tensor, target: int) -> Tensor:
    """Join the pairs of clusters that add the least error (Ward's rule) until ``target`` are left."""
    counts = counts.clamp(min=1e-6)
    while len(centers) > target:
        cost = torch.cdist(centers, centers).square_().div_(1 / counts + 1 / counts[:, None])
        least, partner = torch.maximum(cost, cost.T).fill_diagonal_(torch.inf).min(1)
        own = torch.arange(len(centers), device=centers.device)
        mutual = own[(partner[partner] == own) & (own < partner)]
        kept = mutual[least[mutual].argsort()[: math.ceil((len(centers) - target) / 2)]]
        joined = partner[kept]
        counts[kept] += counts[joined]
        centers[kept] = centers[kept].lerp(centers[joined], (counts[joined] / counts[kept])[:, None])
        left = ~torch.isin(own, joined)
        centers, counts = centers[left], counts[left]
    return centers


def _seed(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++ on centred rows, or on a weighted sample of them in which far rows are sure to appear."""
    tiny = torch.finfo(rows.dtype).tiny
    norms = torch.linalg.vector_norm(rows, dim=1).square()
    weights = torch.ones_like(norms)
    size = max(4096, 8 * count)
    if len(rows) > size:
        chance = 1 + norms / (norms.mean() + tiny)
        chosen = torch.multinomial(chance, size, replacement=True, generator=generator)
        rows, norms, weights = rows[chosen], norms[chosen], 1 / chance[chosen]
    columns = rows.T.contiguous()
    trials = 4 + int(math.log(count))
    closest = torch.full_like(norms, torch.inf)
    picks: list[Tensor] = []
    for _ in range(count):
        chance = weights * closest + tiny if picks else weights
        candidates = torch.multinomial(chance, trials if picks else 1, replacement=True, generator=generator)
        distances = torch.addmm(norms, rows[candidates], columns, alpha=-2).add_(norms[candidates, None])
        distances = torch.minimum(distances.clamp_(min=0), closest)
        best = (distances @ weights).argmin()
        closest = distances[best]
        picks.append(candidates[best])
    return rows[torch.stack(picks)]


def reconstruction_sigma(rows: Tensor, codebook: Tensor) -> Tensor:
    """The ``sigma`` at which :func:`soft_assign` rebuilds ``(n, C)`` rows from the codebook with the least error."""
    offset = rows.mean(0)
    rows, codebook = rows - offset, codebook - offset
    spread = rows.square().mean().sqrt()
    candidates = torch.where(spread > 0, spread, 1) * 2 ** torch.arange(-4, 2.1, 0.25, device=rows.device)
    scores = matmul(rows, codebook.T, -0.5 * codebook.square().sum(1))
    errors = [F.mse_loss(matmul(posteriors(scores / sigma**2), codebook), rows) for sigma in candidates]
    # Well-separated clusters are rebuilt alike by all small sigmas, and the largest of those has the best gradients.
    error = torch.stack(errors)
    return candidates[error <= 1.001 * error.min()].max()
