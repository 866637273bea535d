"""Shorten descriptors for search, in a way that also serves images unlike those it was fitted to."""

import torch
from torch import Tensor

from ssnet_torch.functional.core.normalize import l2_normalize
from ssnet_torch.functional.core.pca import principal_components
from ssnet_torch.nn.features.pca import PCA

_COMPONENTS = 64
# From this many images on, the directions outside the leading components count half.
ENOUGH = 256


class Compact(PCA):
    """Map ``(B, C)`` descriptors to unit ``(B, F)``: a few principal components, and a random projection of the rest.

    Plain PCA is blind outside the span of its sample, which for the first few images of an index is next to nothing.
    Here no direction is lost, and the fewer the images, the nearer the whole is to a plain random projection.

    Args:
        in_features: C.
        out_features: F, at most C.
        whiten: How far the components are shrunk to the variance of the next one, from 0 to 1.

    Example:
        >>> Compact(100, 8).fit(torch.randn(1, 100))(torch.randn(5, 100)).shape
        torch.Size([5, 8])
    """

    mean: torch.nn.Parameter

    def __init__(self, in_features: int, out_features: int, whiten: float = 0.0) -> None:
        super().__init__(in_features, out_features, whiten=whiten, trainable=False)

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        n, mean = len(rows), rows.mean(0)
        trust = min(1, n / ENOUGH)
        # Centred on their own mean, a lone image or a few of one kind would be left with no direction in common.
        self.mean.copy_(mean * n / (n + 2) * (0.5 + 0.5 * trust))
        most = min(_COMPONENTS, 3 * self.out_features // 4, n // 4)
        components, variances = principal_components(rows - mean, most + 1)
        count = int((variances[1:] > 1e-6 * variances.sum() + 1e-12 * mean.square().sum()).sum())
        others = torch.randn(self.out_features - count, self.in_features, generator=generator, device=rows.device)
        basis = torch.linalg.qr(torch.cat([components[:count], others.to(rows.dtype)]).T).Q.T
        self.weight[:count] = basis[:count] * (variances[:count, None] / variances[count]) ** (-self.whiten / 2)
        keeps_length = ((self.in_features - count) / (self.out_features - count)) ** 0.5
        self.weight[count:] = basis[count:] * keeps_length * (1 - 0.5 * trust)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return l2_normalize(super().forward(x, mask))
