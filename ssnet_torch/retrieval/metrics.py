"""The figures that retrieval is judged by."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics.functional.retrieval import retrieval_average_precision, retrieval_precision

from ssnet_torch.retrieval.reranking import reranked

_QUERIES = 256


def retrieval_metrics(
    descriptors: Tensor, labels: Tensor, at: Sequence[int] = (10, 20), *, rerank: bool = False
) -> dict[str, float]:
    """``precision_at_K`` for each K, and ``map``, as fractions, when each image queries all the others.

    An image is relevant to a query if they share a label. Queries with no relevant image are left out.

    Args:
        descriptors: ``(n, F)``, compared by Euclidean distance.
        labels: ``(n,)`` class indices, or ``(n, K)`` zeros and ones.
        rerank: Whether to re-rank as an index of the other images would.

    Example:
        >>> retrieval_metrics(torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([0, 1, 1]), at=[1])
        {'precision_at_1': 0.5, 'map': 0.75}
    """
    if descriptors.ndim != 2 or len(descriptors) != len(labels) or not descriptors.isfinite().all():
        raise ValueError(f"Expected finite descriptors of shape ({len(labels)}, F), got {tuple(descriptors.shape)}.")
    x, labels = descriptors.detach().cpu().double(), labels.cpu()
    # Ranks stand in for the scores, since torchmetrics takes an item whose score is not positive to be irrelevant.
    scores = torch.arange(len(x) - 1, 0, -1, dtype=torch.float32)
    figures = []
    for queries in torch.arange(len(x)).split(_QUERIES):
        distances = torch.cdist(x[queries], x)
        distances[torch.arange(len(queries)), queries] = torch.inf
        distances, rows = (part[:, :-1] for part in distances.sort(stable=True))
        if rerank:
            rows = reranked(x[queries].float(), x, distances, rows)[1]
        alike = labels[queries, None] == labels if labels.ndim == 1 else labels[queries].float() @ labels.float().T > 0
        for relevant in alike.gather(1, rows):
            if relevant.any():
                precisions = [retrieval_precision(scores[:k], relevant[:k], k) for k in at]
                figures.append(torch.stack([*precisions, retrieval_average_precision(scores, relevant)]))
    if not figures:
        raise ValueError("Retrieval cannot be scored: no two images share a label.")
    names = [*(f"precision_at_{k}" for k in at), "map"]
    return dict(zip(names, torch.stack(figures).double().mean(0).tolist(), strict=True))
