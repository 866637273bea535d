"""The interface that all encoders share, and its two kinds: sparse codes and residuals."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ssnet_torch.functional.codebooks.codes import Partitions, covered, expand_codes, pool_codes, pool_partitions
from ssnet_torch.functional.core.checks import check_reduce, check_rows
from ssnet_torch.functional.core.masks import masked, nan_unless_finite
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.regions.pooling import check_partition

Reduce = Literal["mean", "max"]


class Encoder(nn.Module):
    """The base of the layers that turn ``(B, N, C)`` features into codes of width F, singly or pooled over regions.

    Example:
        >>> import torch
        >>> from ssnet_torch.nn import VLAD
        >>> encoder, x = VLAD(8, 4, random_start=True), torch.randn(1, 5, 8)
        >>> encoder(x).shape, encoder.pool(x, torch.tensor([[0, 0, 1, 1, -1]]), 2).shape
        (torch.Size([1, 5, 32]), torch.Size([1, 2, 32]))
    """

    def __init__(self, in_features: int, out_features: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """``(B, N, F)`` codes of ``(B, N, C)`` features. Rows outside the ``(B, N)`` mask give zeros."""
        check_rows(x, self.in_features, mask)
        self._observe(x, mask)
        return self._encode(widen(x), mask)

    def pool(self, x: Tensor, region: Tensor, num_regions: int, reduce: Reduce = "mean") -> Tensor:
        """``(B, R, F)`` pooled codes, given ``(B, N)`` int64 regions with -1 for rows left out. Empty ones are zero."""
        return self.pool_partitions(x, [(region, num_regions)], reduce)

    def pool_partitions(self, x: Tensor, partitions: Partitions, reduce: Reduce = "mean") -> Tensor:
        """:meth:`pool` over each ``(region, num_regions)``, joined along R. The features are encoded once."""
        check_rows(x, self.in_features)
        check_reduce(reduce)
        if not partitions:
            raise ValueError("Expected at least one partition: a pair of regions and their number.")
        for region, _ in partitions:
            check_partition(x, region)
        self._observe(x, covered(partitions))
        return self._pool(widen(x), partitions, reduce)

    def _observe(self, x: Tensor, mask: Tensor | None) -> None:
        self.codebook.observe(x, mask)  # type: ignore[operator, union-attr]

    def _encode(self, x: Tensor, mask: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _pool(self, x: Tensor, partitions: Partitions, reduce: Reduce) -> Tensor:
        raise NotImplementedError


class SparseEncoder(Encoder):
    """An encoder whose code is a few values, one each for some codewords."""

    def _pairs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``(B, N, T)`` codewords and their values. Only pairs of value zero may repeat a codeword."""
        raise NotImplementedError

    def _encode(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return expand_codes(*self._pairs(masked(x, mask)), self.out_features, mask)

    def _pool(self, x: Tensor, partitions: Partitions, reduce: Reduce) -> Tensor:
        return pool_codes(*self._pairs(masked(x, covered(partitions))), self.out_features, partitions, reduce)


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
