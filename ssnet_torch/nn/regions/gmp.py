"""Generalized max pooling as layers."""

from torch import Tensor, nn

from ssnet_torch.functional.regions.gmp import gmp_weights
from ssnet_torch.functional.regions.gmp_ridge import unit_max_pool
from ssnet_torch.functional.regions.pooling import pool_regions
from ssnet_torch.nn.pool_input import as_rows


class GMPWeights(nn.Module):
    """``(B, N)`` weights of ``(B, N, C)`` codes at ``(B, N, 2)`` positions, in each of their ``(B, N)`` regions.

    See :func:`~ssnet_torch.functional.gmp_weights`. The defaults suit codes of unit length.

    Example:
        >>> import torch
        >>> GMPWeights(lambda2=0.0)(torch.eye(2)[None], torch.rand(1, 2, 2), torch.tensor([[0, -1]]), 1)
        tensor([[0.5000, 0.0000]])
    """

    def __init__(self, *, lambda1: float = 1.0, lambda2: float = 0.1, sigma: float = 1.0) -> None:
        super().__init__()
        self.lambda1, self.lambda2, self.sigma = lambda1, lambda2, sigma

    def forward(self, codes: Tensor, xy: Tensor, region: Tensor, num_regions: int) -> Tensor:
        return gmp_weights(codes, xy, region, num_regions, lambda1=self.lambda1, lambda2=self.lambda2, sigma=self.sigma)

    def extra_repr(self) -> str:
        return f"lambda1={self.lambda1}, lambda2={self.lambda2}, sigma={self.sigma}"


class GeneralizedMaxPool(nn.Module):
    """Pool the same inputs as :class:`SecondOrderPool` to ``(B, C)`` vectors of unit length.

    Rare features count about as much as frequent ones: see :func:`~ssnet_torch.functional.generalized_max_pool`.

    Args:
        in_channels: C.
        ridge: The lambda of SSNet Eq. 18, in units of the image's mean squared feature length, so that one value
            serves any backbone. A large one gives average pooling.

    Example:
        >>> import torch
        >>> GeneralizedMaxPool(8)(torch.rand(2, 8, 5, 7)).shape
        torch.Size([2, 8])
    """

    def __init__(self, in_channels: int, ridge: float = 1.0) -> None:
        super().__init__()
        self.in_channels = self.out_features = in_channels
        self.ridge = ridge

    def forward(self, maps: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        return unit_max_pool(*as_rows(self, maps, self.in_channels, mask, weights), ridge=self.ridge)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, ridge={self.ridge}"


class SuperpixelPool(nn.Module):
    """Pool ``(B, N, C)`` codes at ``(B, N, 2)`` positions over ``(B, N)`` regions to ``(B, R, C)`` (SSNet Eq. 26).

    Args:
        gmp: Whether to sum under the weights of Eq. 25, or else to take plain means.
        lambda1, lambda2, sigma: See :func:`~ssnet_torch.functional.gmp_weights`. The defaults suit codes of unit
            length; the codes are used as given.

    Example:
        >>> import torch
        >>> SuperpixelPool()(torch.rand(2, 50, 8), torch.rand(2, 50, 2), torch.randint(5, (2, 50)), 5).shape
        torch.Size([2, 5, 8])
    """

    def __init__(self, *, gmp: bool = True, lambda1: float = 1.0, lambda2: float = 0.1, sigma: float = 1.0) -> None:
        super().__init__()
        self.weights = GMPWeights(lambda1=lambda1, lambda2=lambda2, sigma=sigma) if gmp else None

    def forward(self, codes: Tensor, xy: Tensor, region: Tensor, num_regions: int) -> Tensor:
        if self.weights is None:
            return pool_regions(codes, region, num_regions, reduce="mean")
        return pool_regions(codes, region, num_regions, self.weights(codes, xy, region, num_regions))
