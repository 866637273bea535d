"""Encoders whose code has one value for each codeword."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.codebooks.assignment import check_neighbors, hard_pairs, soft_assign, soft_pairs
from ssnet_torch.functional.codebooks.codes import Partitions, covered, joined_sizes, pool_partitions
from ssnet_torch.functional.codebooks.llc import llc_pairs
from ssnet_torch.functional.codebooks.sparse_code import sparse_pairs
from ssnet_torch.functional.core.masks import masked, nan_unless_finite
from ssnet_torch.functional.core.normalize import l2_normalize
from ssnet_torch.nn.codebooks.dictionary import Dictionary
from ssnet_torch.nn.codebooks.encoder import Reduce, SparseEncoder
from ssnet_torch.nn.codebooks.kmeans import KMeans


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


class LLC(SparseEncoder):
    """``(B, N, K)`` codes of ``(B, N, C)`` features. See :func:`~ssnet_torch.functional.llc`.

    Further settings go to the :class:`KMeans`.

    Example:
        >>> import torch
        >>> LLC(8, 12, random_start=True)(torch.randn(1, 2, 8)).count_nonzero(2)
        tensor([[5, 5]])
    """

    def __init__(
        self, in_features: int, num_codewords: int = 1000, *, neighbors: int = 5, ridge: float = 1e-4, **codebook: Any
    ) -> None:
        super().__init__(in_features, num_codewords)
        check_neighbors(neighbors, num_codewords)
        self.neighbors, self.ridge = neighbors, ridge
        self.codebook = KMeans(in_features, num_codewords, fit_sigma=False, **codebook)

    def _pairs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return llc_pairs(x, self.codebook.centers, self.neighbors, self.ridge)


class SparseCoding(SparseEncoder):
    """Sparse codes of width K. See :func:`~ssnet_torch.functional.sparse_code`.

    Args:
        in_features: C.
        num_codewords: K.
        alpha: The penalty on the codes.
        normalize: Whether to scale the features to unit length first, so that one ``alpha`` suits all kinds of them.
        absolute: Whether to give the codes' magnitudes, which max pooling and the chi-squared kernel need.
        **codebook: Further settings of the :class:`Dictionary`.

    Example:
        >>> import torch
        >>> SparseCoding(8, 12, random_start=True)(torch.randn(1, 6, 8)).shape
        torch.Size([1, 6, 12])
    """

    def __init__(
        self,
        in_features: int,
        num_codewords: int = 1000,
        *,
        alpha: float = 0.15,
        normalize: bool = True,
        absolute: bool = True,
        **codebook: Any,
    ) -> None:
        super().__init__(in_features, num_codewords)
        self.normalize, self.absolute = normalize, absolute
        self.codebook = Dictionary(in_features, num_codewords, alpha=alpha, **codebook)

    def _scaled(self, x: Tensor) -> Tensor:
        return l2_normalize(x) if self.normalize else x

    def _observe(self, x: Tensor, mask: Tensor | None) -> None:
        self.codebook.observe(self._scaled(x), mask)

    def _pairs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        index, values = sparse_pairs(self._scaled(x), self.codebook.atoms, self.codebook.alpha)
        return index, values.abs() if self.absolute else values
