"""The VLAD encoder, and the drop-in pool that is built on it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.codebooks.assignment import hard_assign
from ssnet_torch.functional.codebooks.codes import Partitions, joined_sizes, whole_images
from ssnet_torch.functional.codebooks.vlad import projected_vlad, region_vlads, soft_shares
from ssnet_torch.functional.core.masks import count_rows
from ssnet_torch.nn.codebooks.codebook_pool import CodebookPool
from ssnet_torch.nn.codebooks.encoder import ResidualEncoder
from ssnet_torch.nn.codebooks.kmeans import KMeans


class VLAD(ResidualEncoder):
    """VLAD codes of width ``K * C``, not normalised. See :func:`~ssnet_torch.functional.vlad`.

    Args:
        in_features: C.
        num_codewords: K.
        soft: Whether to assign softly, at the codebook's ``sigma``, so that gradients also move the assignments.
        **codebook: Further settings of the :class:`KMeans`.

    Example:
        >>> import torch
        >>> encoder = VLAD(8, 4)
        >>> _ = encoder.codebook.fit(torch.randn(100, 8))
        >>> encoder(torch.randn(1, 6, 8)).shape
        torch.Size([1, 6, 32])
    """

    def __init__(self, in_features: int, num_codewords: int = 128, *, soft: bool = False, **codebook: Any) -> None:
        super().__init__(in_features, num_codewords, orders=1)
        self.soft = soft
        self.codebook = KMeans(in_features, num_codewords, fit_sigma=soft, **codebook)

    def shares(self, x: Tensor) -> Tensor:
        if self.soft:
            return soft_shares(x, self.codebook.centers, self.codebook.sigma)
        return hard_assign(x, self.codebook.centers)

    def terms(self, x: Tensor, index: Tensor) -> Tensor:
        return (x - F.embedding(index, self.codebook.centers.to(x.dtype)))[..., None, :]

    def _means(self, x: Tensor, partitions: Partitions) -> Tensor:
        sums = region_vlads(x, self.codebook.centers, partitions, self.codebook.sigma if self.soft else None)
        return sums / joined_sizes(partitions).clamp(min=1)[..., None]


class VLADPool(CodebookPool):
    """Softly assigned VLAD of a map's cells: ``(B, C, H, W)`` to unit-length ``(B, K * D)``.

    It trains from its random start on activations of any scale; :func:`ssnet_torch.fit` gives it a better start.

    Args:
        in_channels: C.
        reduce_to: D, the width that cells are reduced to first. It is capped at C.
        num_codewords: K.
        alpha: The exponent of the power normalisation.
        trainable: Whether gradients train the reduction and the centres.

    Example:
        >>> import torch
        >>> VLADPool(512)(torch.rand(2, 512, 7, 7)).shape
        torch.Size([2, 8192])
    """

    encoder: VLAD

    def __init__(
        self,
        in_channels: int,
        reduce_to: int = 256,
        num_codewords: int = 32,
        *,
        alpha: float = 0.5,
        trainable: bool = True,
    ) -> None:
        encoder = VLAD(min(in_channels, reduce_to), num_codewords, soft=True, trainable=trainable, random_start=True)
        super().__init__(in_channels, encoder, alpha, trainable)

    def _mean_code(self, x: Tensor, mask: Tensor | None, weights: Tensor | None) -> Tensor:
        reduce, book = self.reduce, self.encoder.codebook
        (_, n, c), (k, d) = x.shape, book.centers.shape
        # Fitting needs to see the reduced cells, and many codewords make it cheaper to form them.
        if reduce.collector or book.collector or (weights is None and k * c * (2 * n + d) > n * d * (c + 2 * k)):
            return self.encoder.pool_partitions(reduce(x, mask), whole_images(x, mask))[:, 0]
        sums = projected_vlad(x, reduce.weight, reduce.mean, book.centers, book.sigma, mask, weights)  # type: ignore[arg-type]
        return sums / count_rows(x, mask)[:, 0]
