"""The bag-of-words encoders."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.assignment import check_neighbors, hard_pairs, soft_assign, soft_pairs
from ssnet_torch.functional.codes import Partitions, covered, joined_sizes, pool_partitions
from ssnet_torch.functional.masks import masked, nan_unless_finite
from ssnet_torch.nn.encoder import Reduce, SparseEncoder
from ssnet_torch.nn.kmeans import KMeans


class HardAssignment(SparseEncoder):
    """One-hot codes of width K, whose mean is the histogram of words. Further settings go to the :class:`KMeans`.

    The codes have no gradient, so the codebook is always frozen.

    Example:
        >>> HardAssignment(8, 12, random_start=True)(torch.randn(1, 2, 8)).sum(2)
        tensor([[1., 1.]])
    """

    def __init__(self, in_features: int, num_codewords: int = 1000, **codebook: Any) -> None:
        super().__init__(in_features, num_codewords)
        self.codebook = KMeans(in_features, num_codewords, fit_sigma=False, **codebook).requires_grad_(False)

    def _pairs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return hard_pairs(x, self.codebook.centers)


class SoftAssignment(SparseEncoder):
    """Membership probabilities of width K. See :func:`~ssnet_torch.functional.soft_assign`.

    Args:
        in_features: C.
        num_codewords: K.
        sigma: The Gaussians' deviation. By default it is fitted with the codebook.
        neighbors: Share each feature among only this many of its nearest codewords, which is faster.
        **codebook: Further settings of the :class:`KMeans`.

    Example:
        >>> SoftAssignment(8, 12, neighbors=3, random_start=True)(torch.randn(1, 2, 8)).count_nonzero(2)
        tensor([[3, 3]])
    """

    def __init__(
        self,
        in_features: int,
        num_codewords: int = 1000,
        *,
        sigma: float | None = None,
        neighbors: int | None = None,
        **codebook: Any,
    ) -> None:
        super().__init__(in_features, num_codewords)
        if neighbors is not None:
            check_neighbors(neighbors, num_codewords)
        if sigma is not None and sigma <= 0:
            raise ValueError(f"sigma must be positive, or None to fit it, got {sigma}.")
        self.sigma, self.neighbors = sigma, neighbors
        self.codebook = KMeans(in_features, num_codewords, fit_sigma=sigma is None, **codebook)

    def _sigma(self) -> float | Tensor:
        return self.codebook.sigma if self.sigma is None else self.sigma

    def _pairs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return soft_pairs(x, self.codebook.centers, self._sigma(), self.neighbors or self.out_features)

    def _encode(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return soft_assign(x, self.codebook.centers, self._sigma(), mask, neighbors=self.neighbors)

    def _pool(self, x: Tensor, partitions: Partitions, reduce: Reduce) -> Tensor:
        if self.neighbors is not None:
            return super()._pool(x, partitions, reduce)
        x, sizes = masked(x, covered(partitions)), joined_sizes(partitions)[..., None]
        pooled = nan_unless_finite(x.flatten(1))[..., None].expand(-1, sizes.shape[1], self.out_features)
        # A few rows at a time keep the dense codes in the CPU's cache, and bound them on a GPU.
        step = max(1, 2 ** (20 if x.is_cpu else 24) // self.out_features)
        for start in range(0, x.shape[1], step):
            rows = slice(start, start + step)
            codes, parts = self._encode(x[:, rows], None), [(region[:, rows], count) for region, count in partitions]
            part = pool_partitions(codes, parts, "max" if reduce == "max" else "sum")
            pooled = torch.maximum(pooled, part) if reduce == "max" else pooled + part / sizes.clamp(min=1)
        return pooled
