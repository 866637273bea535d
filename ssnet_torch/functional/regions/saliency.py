"""Gestalt saliency of superpixels (SSNet section 3.1), and the choice of the most salient (Eq. 33)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.masks import eager_on_cpu
from ssnet_torch.functional.core.normalize import safe_sqrt
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.features.images import check_range
from ssnet_torch.functional.regions.slic import as_rgb
from ssnet_torch.kernels.bottleneck.op import bottleneck_edges
from ssnet_torch.kernels.region_graph.op import region_graph
from ssnet_torch.kernels.slic.lab import rgb_to_lab

# The graph of an image's regions is a dense matrix.
MAX_SEGMENTS = 4096


def check_segments(num_segments: int) -> None:
    """Raise if there are more regions than :func:`saliency` can compare."""
    if num_segments > MAX_SEGMENTS:
        raise ValueError(
            f"num_segments={num_segments} is too many, since memory grows with its square: use at most {MAX_SEGMENTS}."
        )


def _bottleneck_weight(weights: Tensor, seeds: Tensor, otherwise: float) -> Tensor:
    """The weight of each node's bottleneck edge. Seeds, and nodes that none reaches, have no such edge."""
    edges = bottleneck_edges(weights.detach(), seeds)
    return weights.flatten(1).gather(1, edges.clamp(min=0)).masked_fill(edges < 0, otherwise)


@full_precision
def bottleneck_distance(weights: Tensor, seeds: Tensor) -> Tensor:
    """The heaviest edge that must be crossed to reach each node from a seed (SSNet Eq. 1-6).

    Args:
        weights: ``(B, R, R)`` symmetric edge weights, inf where there is no edge.
        seeds: ``(B, R)`` bool.

    Returns:
        ``(B, R)``: 0 at a seed, and inf where no seed can be reached.

    Example:
        >>> weights = torch.tensor([[[0.0, 2.0, 9.0], [2.0, 0.0, 1.0], [9.0, 1.0, 0.0]]])
        >>> bottleneck_distance(weights, torch.tensor([[True, False, False]]))
        tensor([[0., 2., 2.]])
    """
    if seeds.ndim != 2 or seeds.dtype != torch.bool or weights.shape != (*seeds.shape, seeds.shape[1]):
        raise ValueError(
            f"Expected (B, R, R) weights and (B, R) bool seeds, got {tuple(weights.shape)} "
            f"and {seeds.dtype} {tuple(seeds.shape)}."
        )
    distance = _bottleneck_weight(weights, seeds, torch.inf).masked_fill(seeds, 0)
    return distance.masked_fill(weights.amax((1, 2)).isnan()[:, None], torch.nan)


def _peak_to_one(values: Tensor) -> Tensor:
    # A peak under one unit cannot be seen, and scaling it up would make rounding errors salient.
    return values / values.amax(-1, keepdim=True).clamp(min=1)


def _mahalanobis(colors: Tensor, shares: Tensor) -> Tensor:
    """Eq. 9: ``(B, 4, R)`` distances of ``(B, R, 3)`` colours from four distributions over those colours.

    Gram-Schmidt whitens without forming the covariance. A factorisation's backward would have matrix products,
    which ``torch.compile`` runs in half precision under autocast.
    """
    colors, shares = colors.mT.contiguous()[:, None], shares[:, :, None]
    rest = colors - (shares * colors).sum(3, keepdim=True)
    # Three more points add the identity to the covariance, which is singular for a grey image or a plain side.
    identity = torch.eye(3, dtype=rest.dtype, device=rest.device).expand(*rest.shape[:3], 3)
    rest, shares = torch.cat([identity, rest], dim=3), F.pad(shares, (3, 0), value=1)
    whitened = []
    for _ in range(3):
        products = (shares * rest[:, :, :1] * rest).sum(3, keepdim=True)
        scale = products[:, :, :1].rsqrt()
        whitened.append(rest[:, :, :1] * scale)
        rest = rest[:, :, 1:] - whitened[-1] * (products[:, :, 1:] * scale)
    return safe_sqrt(torch.cat(whitened, dim=2)[..., 3:].square().sum(2))


def _contrast(colors: Tensor, sides: Tensor, used: Tensor) -> Tensor:
    """Eq. 10 and 11, from the ``(B, 4, R)`` regions that touch each side of the image."""
    counts = sides.sum(2, keepdim=True, dtype=colors.dtype)
    distances = _peak_to_one(_mahalanobis(colors, sides / counts) * used[:, None])
    return (counts * distances).sum(1) / counts.sum(1)


def saliency(images: Tensor, labels: Tensor, num_segments: int, *, rounds: int = 2) -> Tensor:
    """Score regions by how cut off they are from the image's border, and how unlike it they look (SSNet Eq. 6-12).

    Args:
        images: ``(B, 3, H, W)`` RGB or ``(B, 1, H, W)`` grey, as floats in [0, 1] or uint8.
        labels: ``(B, H, W)`` int64 in [0, R).
        num_segments: R, at most 4,096.
        rounds: How many times to drop the border regions that look salient from the background (Eq. 8).

    Returns:
        ``(B, R)`` scores in [0, 2]; 0 for an unused label.

    Example:
        >>> labels = torch.zeros(1, 3, 3, dtype=torch.int64)
        >>> labels[0, 1, 1] = 1
        >>> saliency(labels[:, None].float(), labels, num_segments=3)
        tensor([[0., 2., 0.]])
    """
    connectedness, contrast = saliency_terms(images, labels, num_segments, rounds=rounds)
    return connectedness + contrast


@full_precision
def saliency_terms(images: Tensor, labels: Tensor, num_segments: int, *, rounds: int = 2) -> tuple[Tensor, Tensor]:
    """The two ``(B, R)`` terms of :func:`saliency`, each in [0, 1]: connectedness (Eq. 6) and contrast (Eq. 11).

    Example:
        >>> labels = torch.arange(9).view(1, 3, 3)
        >>> [int(term.argmax()) for term in saliency_terms((labels == 4).float().expand(1, 3, 3, 3), labels, 9)]
        [4, 4]
    """
    check_segments(num_segments)
    if eager_on_cpu(images):
        check_range(images)
    images = as_rgb(images)
    if labels.dtype != torch.int64 or labels.shape != (images.shape[0], *images.shape[2:]):
        raise ValueError(
            f"Expected int64 labels of shape {(images.shape[0], *images.shape[2:])}, "
            f"got {labels.dtype} {tuple(labels.shape)}."
        )
    colors, sizes, contacts = region_graph(images, labels, num_segments)
    colors, used, (neighbours, sides) = rgb_to_lab(colors), sizes > 0, contacts.split([num_segments, 4], dim=1)
    channels = colors.mT.contiguous()
    distances = safe_sqrt((channels[..., None] - channels[:, :, None]).square().sum(1))
    weights = torch.where(neighbours, distances, torch.inf)
    contrast = _contrast(colors, sides, used)

    def connectedness(seeds: Tensor) -> Tensor:
        return _peak_to_one(_bottleneck_weight(weights, seeds, 0))

    seeds, count = sides.any(1), used.sum(1, keepdim=True)
    for _ in range(rounds):
        scores = (connectedness(seeds) + contrast).detach()
        remaining = seeds & (scores * count <= scores.sum(1, keepdim=True))
        seeds = torch.where(remaining.any(1, keepdim=True), remaining, seeds)
    return connectedness(seeds), contrast


def select_salient(scores: Tensor, used: Tensor, ratio: float) -> Tensor:
    """Keep the share ``ratio`` of each image's regions that score highest (SSNet Eq. 33).

    The count is rounded to the nearest, and is at least one. Of equal scores, the lower label wins.

    Args:
        scores: ``(B, R)``.
        used: ``(B, R)`` bool, True for the regions that exist.
        ratio: In (0, 1].

    Returns:
        ``(B, R)`` bool.

    Example:
        >>> select_salient(torch.tensor([[0.1, 0.9, 0.5, 0.7]]), torch.tensor([[True, True, True, False]]), 0.67)
        tensor([[False,  True,  True, False]])
    """
    if not 0 < ratio <= 1:
        raise ValueError(f"The ratio of salient regions must lie in (0, 1], got {ratio}.")
    if scores.ndim != 2 or used.shape != scores.shape or used.dtype != torch.bool:
        raise ValueError(
            f"Expected (B, R) scores and (B, R) bool used, got {tuple(scores.shape)} "
            f"and {used.dtype} {tuple(used.shape)}."
        )
    order = scores.argsort(dim=1, descending=True, stable=True)
    rank = torch.empty_like(order).scatter(1, order, used.gather(1, order).cumsum(1))
    # Whole millionths keep the rounding exact, and the same on every device.
    count = (used.sum(1, keepdim=True) * round(ratio * 10**6) + 10**6 // 2) // 10**6
    return used & (rank <= count.clamp(min=1))
