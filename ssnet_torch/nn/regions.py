"""Pool each superpixel's features to one vector."""

from torch import Tensor, nn

from ssnet_torch.functional.regions import pool_regions
from ssnet_torch.nn.gmp import GMPWeights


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
