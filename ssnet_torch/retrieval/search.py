"""Exact nearest neighbours, a block of descriptors at a time."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.precision import full_precision

# Values in a block. The CPU's stays in its cache between the passes over it.
_BLOCK_VALUES = {"cpu": 2**21, "cuda": 2**25}
_QUERIES = 1024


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
    block_size = block_size or max(1, _BLOCK_VALUES["cpu" if queries.is_cpu else "cuda"] // max(width, 512))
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


def _merge_block(queries: Tensor, distances: Tensor, rows: Tensor, block: Tensor, numbers: Tensor) -> None:
    """Update each query's best ``distances`` and ``rows`` in place, with a block whose rows have those ``numbers``."""
    top, width = distances.shape[1], block.shape[1]
    own, lengths = (torch.linalg.vector_norm(x, dim=1).square() for x in (queries, block))
    # Squared distances, less the query's squared length. A product is fast but cancels, so it only makes a shortlist:
    # the rows that could be among the best, given its rounding error.
    rough = torch.addmm(lengths, queries, block.T, alpha=-2)
    error = (8 + 2 * width**0.5) * torch.finfo(block.dtype).eps * (own + lengths.max())
    if not error.isfinite().all():
        raise ValueError("Cannot search: the queries or the descriptors hold NaN or inf.")
    limit = distances[:, -1].square() - own + error
    active = (rough.amin(1) <= limit).nonzero()[:, 0]
    if not len(active):
        return
    rough, limit = rough[active], limit[active]
    shortlist = rough.topk(min(top, len(block)), largest=False)
    limit = limit.minimum(shortlist.values[:, -1] + 2 * error[active])
    length = int((rough <= limit[:, None]).count_nonzero(1).max())
    columns = (shortlist if length <= top else rough.topk(length, largest=False)).indices[:, :length].sort().values
    pieces = columns.split(max(1, len(block) // len(active)), dim=1)
    exact = [torch.linalg.vector_norm(block[piece].sub_(queries[active, None]), dim=2) for piece in pieces]
    merged, order = torch.cat([distances[active], *exact], dim=1).sort(stable=True)
    distances[active] = merged[:, :top]
    rows[active] = torch.cat([rows[active], numbers[columns]], dim=1).gather(1, order[:, :top])
