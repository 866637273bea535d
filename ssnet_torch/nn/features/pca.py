"""A linear reduction that starts from principal components."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.checks import check_width
from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.pca import channel_spread, principal_components
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.nn.fittable import Fittable


class PCA(Fittable):
    """Project ``(B, N, C)`` or ``(B, C)`` rows onto their principal components. Masked rows give zeros.

    Args:
        in_features: C.
        out_features: D, at most C.
        whiten: How far to even out the components' variances, from 0 (or False) to 1 (or True, unit variance).
        center: Whether to subtract the mean.
        standardize: Whether to even out the channels' spreads first. Without it, a few huge channels, as ConvNeXt
            has, drown the rest.
        trainable: Whether gradients go on to train the fitted values.
        random_start: Whether it is a random orthogonal projection until fitted, instead of an error.
        max_samples: The most rows that :func:`ssnet_torch.fit` gathers.

    Example:
        >>> rows = torch.randn(100, 8)
        >>> PCA(8, 3).fit(rows)(rows).shape
        torch.Size([100, 3])
    """

    spread: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        whiten: float = 0.0,
        center: bool = True,
        standardize: bool = False,
        trainable: bool = True,
        random_start: bool = False,
        max_samples: int = 50_000,
    ) -> None:
        super().__init__(max_samples=max_samples, random_start=random_start)
        if not 0 < out_features <= in_features:
            raise ValueError(f"PCA cannot reduce {in_features} features to {out_features}.")
        self.in_features, self.out_features, self.whiten = in_features, out_features, float(whiten)
        self.weight = nn.Parameter(torch.zeros(out_features, in_features), trainable)
        self.mean = nn.Parameter(torch.zeros(in_features), trainable) if center else None
        self.register_buffer("spread", torch.ones(in_features) if standardize else None)
        if random_start:
            nn.init.orthogonal_(self.weight)
            self.remember_start()

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        if self.spread is not None:
            rows = rows / self.spread.copy_(channel_spread(rows))
        if self.mean is not None:
            self.mean.copy_(rows.mean(0))
            rows = rows - self.mean
        components, variances = principal_components(rows, self.out_features)
        # Whitening would blow up the directions that the sample does not span.
        spanned = variances > 1e-8 * variances[0]
        scale = torch.where(spanned, variances, torch.inf) ** (-self.whiten / 2)
        self.weight.copy_(components * scale[:, None])

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        check_width(self, x, self.in_features)
        self.observe(x, mask)
        x = widen(x)
        # The parameters are in standard units, where one learning rate suits all channels.
        weight = (self.weight if self.spread is None else self.weight / widen(self.spread)).T.to(x.dtype)
        if torch.is_grad_enabled():
            x = masked(x, mask)  # NaN in a masked row would reach the weight's gradient.
        bias = None if self.mean is None else matmul(-self.mean[None].to(x.dtype), self.weight.T.to(x.dtype))[0]
        return masked(matmul(x, weight, bias), mask)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, whiten={self.whiten}"
