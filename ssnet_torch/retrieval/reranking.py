"""Re-rank a query's nearest images by how much their own neighbours resemble the query's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision

SHORTLIST = 256
_NEIGHBOURS, _STEPS = 10, 2
# A distance keeps at least this share, so that a near copy of the query stays ahead of any cluster.
_LEAST_SHARE = 0.5
_BATCH_VALUES = {"cpu": 2**20, "cuda": 2**25}


@torch.no_grad()
@full_precision
def reranked(queries: Tensor, descriptors: Any, distances: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Shorten the distances to each query's first ``SHORTLIST`` results, and sort again.

    Within the shortlist, the query and every result are averaged with their nearest neighbours. A distance becomes the
    geometric mean of itself and the distance between those averages, where that is shorter.

    Args:
        queries: ``(Q, F)``.
        descriptors: ``(n, F)``: anything that an array of rows can index.
        distances, rows: ``(Q, top)``, nearest first, as from ``exact_search``.
    """
    count = min(SHORTLIST, rows.shape[1])
    if not count or not len(queries):
        return distances, rows
    step = max(1, _BATCH_VALUES["cpu" if queries.is_cpu else "cuda"] // (count * queries.shape[1]))
    shares = [
        _shares(some, torch.as_tensor(descriptors[shortlist.numpy()]).to(some))
        for some, shortlist in zip(queries.split(step), rows[:, :count].cpu().split(step), strict=True)
    ]
    distances, order = (distances * F.pad(torch.cat(shares), (0, rows.shape[1] - count), value=1)).sort(stable=True)
    return distances, rows.gather(1, order)


def _shares(queries: Tensor, shortlists: Tensor) -> Tensor:
    """The ``(Q, M)`` factors for the distances from ``(Q, F)`` queries to their ``(Q, M, F)`` shortlists."""
    points = F.normalize(torch.cat([queries[:, None], shortlists], dim=1), dim=2)
    cosines = points @ points.mT
    nearest, neighbours = cosines.topk(min(_NEIGHBOURS + 1, points.shape[1]))
    by_rank = 1 - torch.arange(nearest.shape[2], device=points.device) / (_NEIGHBOURS + 1)
    weights = torch.zeros_like(cosines).scatter_(2, neighbours, nearest.clamp(min=0) * by_rank)
    averages = points
    for _ in range(_STEPS):
        averages = F.normalize(weights @ averages, dim=2)
    before, after = (torch.linalg.vector_norm(x[:, 1:] - x[:, :1], dim=2) for x in (points, averages))
    return (after / before.clamp(min=1e-12)).sqrt().clamp(_LEAST_SHARE, 1)
