"""A codebook of atoms for sparse coding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.functional.codebooks.dictionary import learn_dictionary
from ssnet_torch.functional.codebooks.sparse_code import sparse_code
from ssnet_torch.functional.core.checks import check_rows, check_width
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.nn.codebooks.kmeans import initial_codewords
from ssnet_torch.nn.fittable import Fittable


class Dictionary(Fittable):
    """``(K, C)`` ``atoms`` fitted for sparse coding. It maps ``(B, N, C)`` rows to their ``(B, N, K)`` codes.

    Args:
        in_features: C.
        num_codewords: K.
        alpha: The penalty of :func:`~ssnet_torch.functional.sparse_code`. The default suits rows of unit length.
        iterations: How many times fitting codes rows and improves the atoms.
        trainable: Whether gradients go on to train the atoms.
        random_start: Whether it has random atoms until fitted, instead of an error.
        max_samples: The most rows that :func:`ssnet_torch.fit` gathers.

    Example:
        >>> rows = torch.randn(100, 8)
        >>> Dictionary(8, 12, iterations=5).fit(rows)(rows[None]).shape
        torch.Size([1, 100, 12])
    """

    def __init__(
        self,
        in_features: int,
        num_codewords: int,
        *,
        alpha: float = 0.15,
        iterations: int = 100,
        trainable: bool = True,
        random_start: bool = False,
        max_samples: int = 100_000,
    ) -> None:
        super().__init__(max_samples=max_samples, random_start=random_start)
        self.in_features, self.num_codewords = in_features, num_codewords
        self.alpha, self.iterations = alpha, iterations
        self.directions = nn.Parameter(initial_codewords(in_features, num_codewords, random_start), trainable)
        if random_start:
            self.remember_start()

    @property
    def atoms(self) -> Tensor:
        """``(K, C)``, of unit length also under training, since longer atoms would evade the penalty."""
        return F.normalize(widen(self.directions), dim=1)

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        check_width(self, rows, self.in_features)
        atoms = learn_dictionary(rows, self.num_codewords, self.alpha, generator, iterations=self.iterations)
        self.directions.copy_(atoms)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        check_rows(x, self.in_features, mask)
        self.observe(x, mask)
        return sparse_code(x, self.atoms, self.alpha, mask)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_codewords}, alpha={self.alpha}"
