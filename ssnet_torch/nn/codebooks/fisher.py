"""The Fisher encoder, and the drop-in pool that is built on it."""

from typing import Any

from torch import Tensor

from ssnet_torch.functional.codebooks.codes import Partitions, whole_images
from ssnet_torch.functional.codebooks.fisher import fisher_terms, region_fisher_vectors
from ssnet_torch.functional.codebooks.mixture import log_densities, posteriors
from ssnet_torch.nn.codebooks.codebook_pool import CodebookPool
from ssnet_torch.nn.codebooks.encoder import ResidualEncoder
from ssnet_torch.nn.codebooks.gmm import GaussianMixture


class FisherVector(ResidualEncoder):
    """Fisher codes of width ``2 * K * C``, not normalised. See :func:`~ssnet_torch.functional.fisher_vector`.

    Args:
        in_features: C.
        num_codewords: K.
        variance_floor: Higher than a lone mixture's, since the codes divide by the variances.
        **codebook: Further settings of the :class:`GaussianMixture`.

    Example:
        >>> import torch
        >>> encoder = FisherVector(8, 4)
        >>> _ = encoder.codebook.fit(torch.randn(100, 8))
        >>> encoder.pool(torch.randn(1, 6, 8), torch.tensor([[0, 0, 1, 1, 2, -1]]), 3).shape
        torch.Size([1, 3, 64])
    """

    def __init__(
        self, in_features: int, num_codewords: int = 128, *, variance_floor: float = 1e-2, **codebook: Any
    ) -> None:
        super().__init__(in_features, num_codewords, orders=2)
        self.codebook = GaussianMixture(in_features, num_codewords, variance_floor=variance_floor, **codebook)

    def _mixture(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codebook.means, self.codebook.variances, self.codebook.priors

    def shares(self, x: Tensor) -> Tensor:
        return posteriors(log_densities(x, *self._mixture()))

    def terms(self, x: Tensor, index: Tensor) -> Tensor:
        return fisher_terms(x, index, *(part.to(x.dtype) for part in self._mixture()))

    def _means(self, x: Tensor, partitions: Partitions) -> Tensor:
        return region_fisher_vectors(x, *self._mixture(), partitions)


class FisherPool(CodebookPool):
    """The improved Fisher vector of a map's cells: ``(B, C, H, W)`` to unit-length ``(B, 2 * K * D)``.

    It trains from its random start on activations of any scale; :func:`ssnet_torch.fit` gives it a better start.

    Args:
        in_channels: C.
        reduce_to: D, the width that cells are reduced to first. It is capped at C.
        num_codewords: K.
        alpha: The exponent of the power normalisation.
        variance_floor: The least variance that fitting gives a Gaussian, for standardised maps. On CNN features broad
            Gaussians classify better than the most likely ones.
        trainable: Whether gradients train the reduction and the mixture.

    Example:
        >>> import torch
        >>> FisherPool(512)(torch.rand(2, 512, 7, 7)).shape
        torch.Size([2, 4096])
    """

    encoder: FisherVector

    def __init__(
        self,
        in_channels: int,
        reduce_to: int = 256,
        num_codewords: int = 8,
        *,
        alpha: float = 0.5,
        variance_floor: float = 3.0,
        trainable: bool = True,
    ) -> None:
        encoder = FisherVector(
            min(in_channels, reduce_to),
            num_codewords,
            variance_floor=variance_floor,
            trainable=trainable,
            random_start=True,
        )
        super().__init__(in_channels, encoder, alpha, trainable)

    def _mean_code(self, x: Tensor, mask: Tensor | None, weights: Tensor | None) -> Tensor:
        x = self.reduce(x, mask)
        self.encoder.codebook.observe(x, mask)
        return region_fisher_vectors(x, *self.encoder._mixture(), whole_images(x, mask), weights)[:, 0]
