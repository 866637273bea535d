"""Exact nearest neighbours, a block of descriptors at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.precision import full_precision

# Values in a block. The CPU's stays in its cache if there are several passes over it.
_BLOCK_VALUES = {"cpu": 2**21, "cpu, one pass": 2**23, "cuda": 2**25}
_QUERIES = 1024
# With fewer, the CPU is quicker to take the differences in one pass than to take lengths and a product in two.
_PRODUCT_QUERIES = 16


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
    way = "cpu, one pass" if _one_pass(queries) else "cpu" if queries.is_cpu else "cuda"
    block_size = block_size or max(1, _BLOCK_VALUES[way] // max(width, 512))
    distances = queries.new_full((len(queries), min(top, count - len(skip))), torch.inf)
    rows = torch.full_like(distances, -1, dtype=torch.int64)
    for start in range(0, count if distances.numel() else 0, block_size):
        block = torch.as_tensor(descriptors[start : start + block_size]).to(queries)
        numbers = torch.arange(start, start + len(block))
        if len(gone := skip[(skip >= start) & (skip < start + block_size)]):
            kept = ~torch.isin(numbers, gone)
            block, numbers = block[kept], numbers[kept]
        for part in zip(queries.split(_QUERIES), distances.split(_QUERIES), rows.split(_QUERIES), strict=True):
            if len(block):
                _merge_block(*part, block, numbers.to(rows.device))
    return distances, rows


def _one_pass(queries: Tensor) -> bool:
    return queries.is_cpu and len(queries) < _PRODUCT_QUERIES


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
    for rough, own, error in _estimates(queries, block):
        if not error.isfinite().all():
            raise ValueError("Cannot search: the queries or the descriptors hold NaN or inf.")
        limit = to_beat.square() - own + error
        active = (rough.amin(1) <= limit).nonzero()[:, 0]
        rough = rough[active]
        near = rough <= limit[active, None]
        # Measuring a pair exactly costs about as much as fifty pairs of a product.
        affordable = len(queries) * len(block) / 50
        if near.count_nonzero() > affordable and len(block) > top:
            near &= rough <= rough.topk(top, largest=False).values[:, -1:] + 2 * error[active, None]
        if near.count_nonzero() <= affordable:
            break
    return active, near


def _estimates(queries: Tensor, block: Tensor) -> Iterator[tuple[Tensor, Tensor | float, Tensor]]:
    """Ever better ``(Q, n)`` squared distances less a term for each query, with that term and a bound on the error."""
    summing = (8 + 2 * block.shape[1] ** 0.5) * torch.finfo(block.dtype).eps
    if _one_pass(queries):
        from ssnet_torch.kernels.distances_numba import squared_distances

        squares = squared_distances(queries, block)
        yield squares, 0.0, squares.amax(1) * summing
        return
    own, lengths = (torch.linalg.vector_norm(x, dim=1).square() for x in (queries, block))
    quick = block.is_cpu and torch.cpu._is_avx512_bf16_supported()
    for dtype in [torch.bfloat16, block.dtype] if quick else [block.dtype]:
        # A product is fast but cancels. Both factors are rounded, then their sum, then the result.
        rough = (queries.to(dtype) @ block.to(dtype).T).to(block.dtype).mul_(-2).add_(lengths)
        yield rough, own, (own + lengths.max()) * (1.6 * torch.finfo(dtype).eps + summing)
