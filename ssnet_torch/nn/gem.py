"""Generalised mean pooling."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.masks import count_rows, masked, nan_unless_finite
from ssnet_torch.functional.core.normalize import l2_normalize
from ssnet_torch.nn.pool_input import as_rows, relative_weights

_LEAST_EXPONENT = 0.1


class GeMPool(nn.Module):
    """Pool each channel to ``mean(x ** p) ** (1 / p)``, giving ``(B, C)`` vectors of unit length.

    It takes the same inputs as :class:`SecondOrderPool`. ``p=1`` gives the average, and a large p the maximum.

    Args:
        in_channels: C.
        p: The exponent, which is shared by all channels.
        eps: Smaller values, and so all negative ones, count as this.
        trainable: Whether gradients train the exponent.

    Example:
        >>> GeMPool(2, p=2.0, trainable=False)(torch.tensor([[[3.0, 0.0], [3.0, 32**0.5]]]))
        tensor([[0.6000, 0.8000]])
    """

    def __init__(self, in_channels: int, p: float = 3.0, *, eps: float = 1e-6, trainable: bool = True) -> None:
        super().__init__()
        if not (p > _LEAST_EXPONENT and eps > 0):
            raise ValueError(f"GeMPool needs p above {_LEAST_EXPONENT} and eps above 0, got {p} and {eps}.")
        self.in_channels, self.out_features, self.eps = in_channels, in_channels, eps
        self.p = nn.Parameter(torch.full((1,), float(p)), trainable)

    def forward(self, maps: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        rows, mask, weights = as_rows(self, maps, self.in_channels, mask, weights)
        x, p = rows.clamp(min=self.eps), self.p.to(rows.dtype).clamp(min=_LEAST_EXPONENT)
        # Dividing by the peak keeps the powers in range. It cancels out, so it needs no gradient.
        peak = x.detach().amax(1, keepdim=True)
        powers = (x / peak) ** p
        powers = masked(powers, mask) if weights is None else powers * relative_weights(x, mask, weights)
        mean = powers.sum(1, keepdim=True) / count_rows(x, mask)
        pooled = torch.where(mean == 0, 1, mean) ** (1 / p) * (mean != 0) * peak
        return l2_normalize(pooled[:, 0] + nan_unless_finite(rows.sum(1)))

    def extra_repr(self) -> str:
        return f"{self.in_channels}, eps={self.eps}"
