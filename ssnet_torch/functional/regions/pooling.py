"""Pool local features over a partition: ``(B, N)`` int64 labels in ``[0, R)``, with -1 for rows left out."""

from typing import Literal

import torch
from torch import Tensor

from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.precision import full_precision


def check_partition(x: Tensor, region: Tensor) -> None:
    """Raise unless ``region`` labels the rows of ``(B, N, C)`` features."""
    if x.ndim != 3 or region.shape != x.shape[:2] or region.dtype != torch.int64:
        raise ValueError(
            "Expected features of shape (B, N, C) and int64 regions of shape (B, N), "
            f"got {tuple(x.shape)} and {region.dtype} {tuple(region.shape)}."
        )


def label_sums(rows: Tensor, labels: Tensor, count: int) -> Tensor:
    """``(count, ...)`` sums of the ``(n, ...)`` rows that have each label, the same at every call."""
    sums = rows.new_zeros(count, *rows.shape[1:])
    # On CUDA index_add sums in no fixed order. index_put sorts first.
    return sums.index_put((labels,), rows, accumulate=True) if rows.is_cuda else sums.index_add(0, labels, rows)


def region_sizes(region: Tensor, num_regions: int) -> Tensor:
    """How many rows each region holds, as ``(B, R)`` int64.

    Example:
        >>> region_sizes(torch.tensor([[2, 0, 2, -1]]), 3)
        tensor([[1, 0, 2]])
    """
    sizes = region.new_zeros(region.shape[0], num_regions + 1)
    return sizes.scatter_add(1, region + 1, torch.ones_like(region))[:, 1:]


@full_precision
def pool_regions(
    x: Tensor,
    region: Tensor,
    num_regions: int,
    weights: Tensor | None = None,
    reduce: Literal["sum", "mean", "max"] = "sum",
) -> Tensor:
    """Pool each region's weighted rows (SSNet Eq. 26). An empty region gives zeros.

    Args:
        x: ``(B, N, C)``.
        region: ``(B, N)`` int64 in ``[0, num_regions)``, or -1 for rows that have no effect.
        num_regions: R.
        weights: ``(B, N)`` factors on the rows.
        reduce: Their ``"sum"``, that sum over the number of rows (``"mean"``), or their ``"max"``.

    Returns:
        ``(B, R, C)``.

    Example:
        >>> pool_regions(torch.tensor([[[1.0], [2.0], [4.0], [8.0]]]), torch.tensor([[2, 0, 2, -1]]), 3)[..., 0]
        tensor([[2., 0., 5.]])
    """
    check_partition(x, region)
    if reduce not in ("sum", "mean", "max"):
        raise ValueError(f"reduce must be 'sum', 'mean' or 'max', got {reduce!r}.")
    if weights is not None:
        if weights.shape != region.shape:
            raise ValueError(f"Expected weights of shape {tuple(region.shape)}, got {tuple(weights.shape)}.")
        x = x * torch.where(region >= 0, weights, 0)[..., None]
    batch, _, channels = x.shape
    # Each image has a spare slot for the rows left out. Looking slots up makes a label past the end an error.
    slots = torch.arange(batch * (num_regions + 1), device=x.device).view(batch, num_regions + 1)
    slot = slots.gather(1, region + 1).flatten()
    if reduce == "max":
        rows = masked(x, region >= 0).flatten(0, 1)
        pooled = x.new_zeros(slots.numel(), channels)
        pooled = pooled.scatter_reduce(0, slot[:, None].expand_as(rows), rows, "amax", include_self=False)
    else:
        pooled = label_sums(x.flatten(0, 1), slot, slots.numel())
    pooled = pooled.view(batch, num_regions + 1, channels)[:, 1:]
    return pooled / region_sizes(region, num_regions).clamp(min=1)[..., None] if reduce == "mean" else pooled


@full_precision
def regions_at(labels: Tensor, xy: Tensor, mask: Tensor | None = None) -> Tensor:
    """The ``(B, N)`` regions that ``(B, H, W)`` labels give to ``(B, N, 2)`` positions in [0, 1]; -1 where masked.

    Example:
        >>> regions_at(torch.tensor([[[0, 1], [2, 3]]]), torch.tensor([[[0.9, 0.1], [1.0, 1.0]]]))
        tensor([[1, 3]])
    """
    if labels.ndim != 3 or xy.ndim != 3 or xy.shape[0] != labels.shape[0] or xy.shape[2] != 2:
        raise ValueError(
            f"Expected labels (B, H, W) and positions (B, N, 2), got {tuple(labels.shape)} and {tuple(xy.shape)}."
        )
    _, height, width = labels.shape
    region = labels.flatten(1).gather(1, quantize(xy[..., 1], height) * width + quantize(xy[..., 0], width)).long()
    return region if mask is None else torch.where(mask, region, -1)


def quantize(position: Tensor, bins: int) -> Tensor:
    """Which of ``bins`` even parts of [0, 1] holds each position. Those outside go to the nearest part."""
    return (position * bins).long().clamp(0, bins - 1)
