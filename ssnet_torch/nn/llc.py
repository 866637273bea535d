"""The locality-constrained linear encoder."""

from typing import Any

from torch import Tensor

from ssnet_torch.functional.assignment import check_neighbors
from ssnet_torch.functional.llc import llc_pairs
from ssnet_torch.nn.encoder import SparseEncoder
from ssnet_torch.nn.kmeans import KMeans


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
