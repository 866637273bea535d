"""The sparse-coding encoder."""

from typing import Any

from torch import Tensor

from ssnet_torch.functional.normalize import l2_normalize
from ssnet_torch.functional.sparse_code import sparse_pairs
from ssnet_torch.nn.dictionary import Dictionary
from ssnet_torch.nn.encoder import SparseEncoder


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
