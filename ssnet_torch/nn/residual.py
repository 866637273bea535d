"""What Fisher vectors and VLAD share: a code with one block of residual terms for each codeword."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ssnet_torch.functional.codes import Partitions, covered, pool_partitions
from ssnet_torch.functional.masks import masked, nan_unless_finite
from ssnet_torch.nn.encoder import Encoder, Reduce


class ResidualEncoder(Encoder):
    """An encoder whose code, seen as ``(orders, K, C)``, is each codeword's terms times the row's share in it."""

    def __init__(self, in_features: int, num_codewords: int, orders: int) -> None:
        super().__init__(in_features, orders * num_codewords * in_features)
        self.num_codewords, self.orders = num_codewords, orders

    def shares(self, x: Tensor) -> Tensor:
        """``(B, N, K)``: how each row is shared among the codewords."""
        raise NotImplementedError

    def terms(self, x: Tensor, index: Tensor) -> Tensor:
        """``(..., orders, C)`` terms of ``(..., C)`` rows about the codewords ``index``; the two broadcast."""
        raise NotImplementedError

    def _means(self, x: Tensor, partitions: Partitions) -> Tensor:
        raise NotImplementedError

    def _encode(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = masked(x, mask)
        terms = self.terms(x[:, :, None], torch.arange(self.num_codewords, device=x.device))
        return (terms.transpose(2, 3) * masked(self.shares(x), mask)[:, :, None, :, None]).flatten(2)

    def _pool(self, x: Tensor, partitions: Partitions, reduce: Reduce) -> Tensor:
        if reduce == "mean":
            return self._means(x, partitions)
        x = masked(x, covered(partitions))

        def maxima(x: Tensor, share: Tensor, index: Tensor) -> Tensor:
            block = self.terms(x, index).flatten(2) * share[..., None]
            return pool_partitions(block, partitions, "max")

        # One codeword at a time, and again in the backward pass, so that all the codes never exist together.
        indices = torch.arange(self.num_codewords, device=x.device).split(1)
        blocks = [
            checkpoint(maxima, x, share, index, use_reentrant=False).unflatten(2, (self.orders, self.in_features))
            for share, index in zip(self.shares(x).unbind(2), indices, strict=True)
        ]
        return torch.stack(blocks, dim=3).flatten(2) + nan_unless_finite(x.flatten(1))[..., None]
