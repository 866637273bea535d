"""What the drop-in pools that use a codebook share."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.checks import check_maps
from ssnet_torch.functional.codes import whole_images
from ssnet_torch.functional.features import flatten_maps
from ssnet_torch.functional.masks import masked
from ssnet_torch.functional.normalize import l2_normalize, power_normalize, safe_rsqrt
from ssnet_torch.functional.precision import widen
from ssnet_torch.nn.encoder import Encoder
from ssnet_torch.nn.pca import PCA


class CodebookPool(nn.Module):
    """Standardise a map, reduce its cells, average their codes, and power- and L2-normalise the result."""

    def __init__(self, in_channels: int, encoder: Encoder, alpha: float, trainable: bool) -> None:
        super().__init__()
        self.in_channels, self.out_features, self.alpha = in_channels, encoder.out_features, alpha
        self.reduce = PCA(in_channels, encoder.in_features, trainable=trainable, random_start=True)
        self.encoder = encoder

    def forward(self, maps: Tensor, mask: Tensor | None = None) -> Tensor:
        """Unit-length ``(B, F)`` from ``(B, C, H, W)`` maps and an optional ``(B, H, W)`` mask."""
        check_maps(self, maps, self.in_channels)
        cells = flatten_maps(widen(maps), mask)
        x = self.reduce(_standardize(cells.values, cells.mask), cells.mask)
        pooled = self.encoder.pool_partitions(x, whole_images(x, cells.mask))[:, 0]
        return l2_normalize(power_normalize(pooled, self.alpha))


def _standardize(x: Tensor, mask: Tensor) -> Tensor:
    """Give each image's values a mean of zero and a variance of at most one, which the random codewords expect."""
    count = (mask.sum(1) * x.shape[2]).clamp(min=1)[:, None, None]
    peak = x.detach().abs().amax((1, 2), keepdim=True)
    x = x / torch.where(peak == 0, 1, peak)
    # Dividing by the deviation instead would blow a constant map's rounding errors up.
    scale = safe_rsqrt(x.square().sum((1, 2), keepdim=True) / count)
    return masked((x - x.sum((1, 2), keepdim=True) / count) * scale, mask)
