"""Narrow Fisher and VLAD codes, for the stages that need a code for every feature."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.codebooks.codes import Partitions, covered, pool_partitions
from ssnet_torch.functional.codebooks.reduced_codes import Blocks, block_components
from ssnet_torch.functional.core.checks import check_width
from ssnet_torch.functional.core.masks import masked, nan_unless_finite
from ssnet_torch.functional.core.normalize import l2_normalize
from ssnet_torch.functional.core.pca import principal_components
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.kernels.blocks.op import block_product
from ssnet_torch.nn.codebooks.encoder import Encoder, Reduce, ResidualEncoder
from ssnet_torch.nn.fittable import Fittable


class ReducedCodes(Encoder, Fittable):
    """A :class:`FisherVector` or :class:`VLAD` encoder's codes, projected onto D principal components.

    The wide codes are never formed: each codeword projects only the features that it has a share in. Counting those
    synchronises with a GPU. No mean is subtracted, since these codes average to zero under a fitted codebook.

    Args:
        encoder: Its codebook is fitted first.
        out_features: D.
        min_share: A feature's posteriors up to this count as zero.
        bands: If given, the components are those of pooled codes, one for each of this many runs of consecutive
            features in an image, and ``fit`` takes such codes. By default they are those of single features' codes,
            and ``fit`` takes features.
        trainable: Whether gradients go on to train the projection.
        max_samples: The most rows that :func:`ssnet_torch.fit` gathers: 100,000 features or 4,096 pooled codes.

    Example:
        >>> from ssnet_torch.nn.codebooks.fisher import FisherVector
        >>> rows = torch.randn(200, 8)
        >>> reduced = ReducedCodes(FisherVector(8, 4), 10)
        >>> _ = reduced.encoder.codebook.fit(rows)
        >>> reduced.fit(rows)(rows[None]).shape
        torch.Size([1, 200, 10])
    """

    def __init__(
        self,
        encoder: ResidualEncoder,
        out_features: int = 1000,
        *,
        min_share: float = 0.01,
        bands: int | None = None,
        trainable: bool = True,
        max_samples: int | None = None,
    ) -> None:
        max_samples = max_samples or (4096 if bands else 100_000)
        super().__init__(encoder.in_features, out_features, max_samples=max_samples, random_start=False)
        if not isinstance(encoder, ResidualEncoder):
            raise ValueError(f"ReducedCodes takes FisherVector or VLAD, got {type(encoder).__name__}: use PCA instead.")
        if not 0 < out_features <= encoder.out_features:
            raise ValueError(f"Cannot reduce codes of width {encoder.out_features} to {out_features}.")
        self.encoder, self.min_share, self.bands = encoder, min_share, bands
        shape = (encoder.num_codewords, encoder.orders * encoder.in_features, out_features)
        self.weight = nn.Parameter(torch.zeros(shape), trainable)

    @property
    def projection(self) -> Tensor:
        """``(F, D)``: the matrix that takes the encoder's own codes, single or pooled, to the reduced ones."""
        return self.weight.unflatten(1, (self.encoder.orders, -1)).transpose(0, 1).flatten(0, 2)

    def _observe(self, x: Tensor, mask: Tensor | None) -> None:
        self.encoder._observe(x, mask)
        if self.bands and self.collector is not None:
            mask = torch.ones_like(x[..., 0], dtype=torch.bool) if mask is None else mask
            band = (mask.cumsum(1) - 1) * self.bands // mask.sum(1, keepdim=True).clamp(min=1)
            x = l2_normalize(self.encoder.pool(x, torch.where(mask, band, -1), self.bands))
            mask = x.any(2)
        self.observe(x, mask)

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        check_width(self, rows, self.encoder.out_features if self.bands else self.in_features)
        if self.bands:
            components = principal_components(rows, self.out_features)[0].T
            self.weight.copy_(
                components.unflatten(0, (self.encoder.orders, len(self.weight), -1)).transpose(0, 1).flatten(1, 2)
            )
        else:
            self.encoder._observe(rows, None)
            chunks = [(self._blocks(chunk[None], None), len(chunk)) for chunk in rows.split(32_768)]
            self.weight.copy_(block_components(chunks, len(self.weight), self.out_features))

    def _blocks(self, x: Tensor, mask: Tensor | None) -> Blocks:
        shares = masked(self.encoder.shares(x), mask).flatten(0, 1)
        columns, rows = (shares > self.min_share).T.nonzero(as_tuple=True)
        terms = self.encoder.terms(x.flatten(0, 1).index_select(0, rows), columns).flatten(1)
        return terms * shares[rows, columns, None], rows, columns

    @full_precision
    def _encode(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = masked(x, mask)
        codes = block_product(*self._blocks(x, mask), self.weight.to(x.dtype), x.shape[0] * x.shape[1])
        return codes.add_(nan_unless_finite(x.flatten(0, 1))).view(*x.shape[:2], self.out_features)

    def _pool(self, x: Tensor, partitions: Partitions, reduce: Reduce) -> Tensor:
        mask = covered(partitions)
        pooled = pool_partitions(self._encode(x, mask), partitions, reduce)
        return pooled + nan_unless_finite(masked(x, mask).flatten(1))[..., None]
