"""Exact nearest neighbours, a block of descriptors at a time."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision

# Values in a block. The CPU's stays in its cache.
_CPU_BLOCK, _GPU_BLOCK = 2**21, 2**25
_QUERIES = 1024
# The relative error of a matrix product whose inputs are rounded to bfloat16, the coarsest that torch can be set to.
_PRODUCT_ERROR = 0.008


@torch.no_grad()
@full_precision
def exact_search(
    queries: Tensor, descriptors: Any, top: int = 10, *, skip: Tensor | None = None, block_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each query's nearest descriptors by Euclidean distance, found on the queries' device.

    A matrix product rules out most rows, and the others are measured by their differences. So the result is exact
    among near copies too, and does not depend on ``torch.set_float32_matmul_precision``.

    Args:
        queries: ``(Q, F)``.
        descriptors: ``(n, F)`` on any device or on disk: a tensor, an array, or anything else with a ``shape`` whose
            slices are those.
        top: How many to find. There are fewer when there are fewer descriptors.
        skip: The int64 rows to leave out.
        block_size: The rows read at a time, which bounds the memory.

    Returns:
        ``(Q, top)`` distances and int64 rows, nearest first, and the earlier row first among equals.

    Example:
        >>> exact_search(torch.tensor([[0.0, 0.0]]), torch.tensor([[3.0, 4.0], [9.0, 9.0], [0.0, 1.0]]), top=2)
        (tensor([[1., 5.]]), tensor([[2, 0]]))
    """
    if queries.ndim != 2 or tuple(descriptors.shape[1:]) != queries.shape[1:] or not queries.is_floating_point():
        raise ValueError(f"Expected floats (Q, F) and (n, F), got {(*queries.shape,)} and {(*descriptors.shape,)}.")
    if top < 1 or (block_size is not None and block_size < 1):
        raise ValueError(f"top and block_size must be at least 1, got {top} and {block_size}.")
    count, width = descriptors.shape
    block_size = block_size or max(1, (_CPU_BLOCK if queries.is_cpu else _GPU_BLOCK) // max(width, 512))
    skip = torch.empty(0, dtype=torch.int64) if skip is None else skip.cpu().unique()
    distances = queries.new_full((len(queries), min(top, count - len(skip))), torch.inf)
    rows = torch.full_like(distances, -1, dtype=torch.int64)
    if not distances.numel():
        return distances, rows
    finite = _squared_lengths(queries).isfinite().all()
    for start in range(0, count, block_size):
        stop = min(count, start + block_size)
        block = torch.as_tensor(descriptors[start:stop]).to(queries)
        numbers = torch.arange(start, stop, device=queries.device)
        if len(skipped := skip[(skip >= start) & (skip < stop)]):
            kept = torch.isin(torch.arange(start, stop), skipped, invert=True).nonzero()[:, 0].to(queries.device)
            block, numbers = block[kept], numbers[kept]
        if not len(block):
            continue
        lengths = _squared_lengths(block)
        finite &= lengths.isfinite().all()
        for some, best, best_rows in zip(*(x.split(_QUERIES) for x in (queries, distances, rows)), strict=True):
            query, row = _candidates(some, block, lengths, best)
            pieces = zip(query.split(block_size), row.split(block_size), strict=True)
            exact = torch.cat([torch.linalg.vector_norm(block[j].sub_(some[i]), dim=1) for i, j in pieces])
            _keep_nearest(best, best_rows, query, exact, numbers[row])
    if not finite:
        raise ValueError("Cannot search: the queries or the descriptors hold NaN or inf.")
    return distances, rows


def _squared_lengths(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1).square()


def _candidates(queries: Tensor, block: Tensor, lengths: Tensor, best: Tensor) -> tuple[Tensor, ...]:
    """The (query, row) pairs that may enter the ``best`` distances so far. This is a block's one wait for a GPU."""
    own, top = _squared_lengths(queries), best.shape[1]
    # Squared distances, less each query's own squared length.
    estimates = torch.addmm(lengths, queries, block.T, alpha=-2)
    error = _PRODUCT_ERROR * (own + lengths.max())
    limit = best[:, -1].square() - own
    if len(block) > top:
        limit = limit.minimum(estimates.topk(top, largest=False).values[:, -1] + error)
    return (estimates <= (limit + error)[:, None]).nonzero(as_tuple=True)


def _keep_nearest(best: Tensor, best_rows: Tensor, query: Tensor, distances: Tensor, rows: Tensor) -> None:
    """Merge (query, distance, row) triples into the ``(Q, top)`` results, in place."""
    queries, ranks = (torch.arange(size, device=best.device) for size in best.shape)
    query = torch.cat([queries[:, None].expand_as(best).flatten(), query])
    distances, rows = torch.cat([best.flatten(), distances]), torch.cat([best_rows.flatten(), rows])
    by_distance = distances.argsort(stable=True)
    query, by_query = query[by_distance].sort(stable=True)
    nearest = by_distance[by_query][torch.searchsorted(query, queries)[:, None] + ranks]
    best.copy_(distances[nearest])
    best_rows.copy_(rows[nearest])
