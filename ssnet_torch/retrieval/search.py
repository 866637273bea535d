"""Exact nearest neighbours, a block of descriptors at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.kernels.product import product
from ssnet_torch.kernels.within import maybe_within

# Values in a block. The CPU's stays in its cache if there are several passes over it.
_BLOCK_VALUES = {"cpu": 2**21, "cpu, one pass": 2**23, "cuda": 2**25}
_QUERIES = 1024
# With fewer, the CPU is quicker to take the differences than a product.
_PRODUCT_QUERIES = 12
# With wider rows, the screening loop's operands leave the cache.
_SCREENED_WIDTH = 2048


@torch.no_grad()
@full_precision
def exact_search(
    queries: Tensor, descriptors: Any, top: int = 10, *, skip: Tensor | None = None, block_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each query's nearest descriptors by Euclidean distance, found on the queries' device.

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
    skip = torch.empty(0, dtype=torch.int64) if skip is None else skip.cpu().unique()
    distances = queries.new_full((len(queries), min(top, count - len(skip))), torch.inf)
    rows = torch.full_like(distances, -1, dtype=torch.int64)
    start = seen = 0
    while start < count and distances.numel():
        screen = _worth_screening(queries, top, seen)
        way = "cpu, one pass" if screen or _by_differences(queries) else "cpu" if queries.is_cpu else "cuda"
        stop = min(count, start + (block_size or max(1, _BLOCK_VALUES[way] // max(width, 512))))
        block, numbers = torch.as_tensor(descriptors[start:stop]).to(queries), torch.arange(start, stop)
        if len(gone := skip[(skip >= start) & (skip < stop)]):
            kept = ~torch.isin(numbers, gone)
            block, numbers = block[kept], numbers[kept]
        for some, best, best_rows in zip(*(x.split(_QUERIES) for x in (queries, distances, rows)), strict=True):
            near = maybe_within(some, best[:, -1], block, _rounding(block)).nonzero()[:, 0] if screen else slice(None)
            if len(candidates := numbers[near]):
                _merge_block(some, best, best_rows, block[near], candidates.to(rows.device))
        start, seen = stop, seen + len(block)
    return distances, rows


def _by_differences(queries: Tensor) -> bool:
    return queries.is_cpu and len(queries) < _PRODUCT_QUERIES


def _worth_screening(queries: Tensor, top: int, seen: int) -> bool:
    """Whether the CPU's loop would rule out most rows: one enters a query's best with odds of ``top / seen``."""
    suited = queries.is_cpu and queries.dtype == torch.float32 and queries.shape[1] <= _SCREENED_WIDTH
    return suited and not _by_differences(queries) and seen >= 4 * top * min(len(queries), _QUERIES)


def _merge_block(queries: Tensor, distances: Tensor, rows: Tensor, block: Tensor, numbers: Tensor) -> None:
    """Update each query's best ``distances`` and ``rows`` in place, with a block whose rows have those ``numbers``."""
    top = distances.shape[1]
    active, near = _shortlist(queries, block, distances[:, -1], top)
    if not len(active):
        return
    (query, column), counts = near.nonzero().unbind(1), near.count_nonzero(1)
    pieces = zip(active[query].split(len(block)), column.split(len(block)), strict=True)
    exact = torch.cat([torch.linalg.vector_norm(block[j].sub_(queries[i]), dim=1) for i, j in pieces])
    slot = top + torch.arange(len(query), device=query.device) - (counts.cumsum(0) - counts)[query]
    room = (0, int(counts.max()))
    both, both_rows = F.pad(distances[active], room, value=torch.inf), F.pad(rows[active], room)
    both[query, slot], both_rows[query, slot] = exact, numbers[column]
    both, order = both.sort(stable=True)
    distances[active], rows[active] = both[:, :top], both_rows.gather(1, order[:, :top])


def _shortlist(queries: Tensor, block: Tensor, to_beat: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """The queries that may find better rows in a block, and for each of them a mask of those rows.

    A row is ruled out only if its estimate is worse by more than the error.
    """
    rough, own, error = _estimate(queries, block)
    if not error.isfinite().all():
        raise ValueError("Cannot search: the queries or the descriptors hold NaN or inf.")
    limit = to_beat.square() - own + error
    active = (rough.amin(1) <= limit).nonzero()[:, 0]
    rough = rough[active]
    near = rough <= limit[active, None]
    # Measuring a pair exactly costs about as much as fifty pairs of a product.
    if near.count_nonzero() > len(queries) * len(block) / 50 and len(block) > top:
        near &= rough <= rough.topk(top, largest=False).values[:, -1:] + 2 * error[active, None]
    return active, near


def _estimate(queries: Tensor, block: Tensor) -> tuple[Tensor, Tensor | float, Tensor]:
    """``(Q, n)`` squared distances less a term for each query, with that term and a bound on the error."""
    if _by_differences(queries):
        from ssnet_torch.kernels.distances_numba import squared_distances

        squares = squared_distances(queries, block)
        return squares, 0.0, squares.amax(1) * _rounding(block)
    # A product is fast but cancels, so its error follows the lengths and not the distances.
    own, lengths = (torch.linalg.vector_norm(x, dim=1).square() for x in (queries, block))
    return product(block, queries.T).T.mul_(-2).add_(lengths), own, (own + lengths.max()) * _rounding(block)


def _rounding(block: Tensor) -> float:
    """A bound on the relative error of a sum along a row."""
    return (10 + 2 * block.shape[1] ** 0.5) * torch.finfo(block.dtype).eps
