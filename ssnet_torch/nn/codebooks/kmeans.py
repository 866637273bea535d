"""A codebook of cluster centres."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.codebooks.assignment import nearest_codewords
from ssnet_torch.functional.codebooks.kmeans import kmeans, reconstruction_sigma
from ssnet_torch.functional.core.checks import check_mask, check_width
from ssnet_torch.nn.fittable import Fittable


class KMeans(Fittable):
    """``(K, C)`` ``centers`` fitted by k-means. It maps ``(B, N, C)`` or ``(B, C)`` rows to their nearest's index.

    Args:
        in_features: C.
        num_codewords: K.
        iterations: The most steps of Lloyd's algorithm.
        fit_sigma: Whether fitting also sets ``sigma``, the width of soft assignment that rebuilds the rows best.
        trainable: Whether gradients go on to train the centres.
        random_start: Whether it starts from random centres that suit rows of unit variance, instead of an error.
        max_samples: The most rows that :func:`ssnet_torch.fit` gathers.

    Example:
        >>> rows = torch.randn(100, 8)
        >>> KMeans(8, 4).fit(rows).centers.shape
        torch.Size([4, 8])
    """

    sigma: Tensor

    def __init__(
        self,
        in_features: int,
        num_codewords: int,
        *,
        iterations: int = 100,
        fit_sigma: bool = True,
        trainable: bool = True,
        random_start: bool = False,
        max_samples: int = 100_000,
    ) -> None:
        super().__init__(max_samples=max_samples, random_start=random_start)
        self.in_features, self.num_codewords, self.iterations = in_features, num_codewords, iterations
        self.fit_sigma = fit_sigma
        self.centers = nn.Parameter(initial_codewords(in_features, num_codewords, random_start), trainable)
        self.register_buffer("sigma", torch.tensor(1.0))
        if random_start:
            self.remember_start()

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        check_width(self, rows, self.in_features)
        centers = kmeans(rows, self.num_codewords, generator, iterations=self.iterations)
        self.centers.copy_(centers)
        if self.fit_sigma:
            sample = rows[torch.randperm(len(rows), generator=generator, device=rows.device)[:2048]]
            self.sigma.copy_(reconstruction_sigma(sample, centers))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """int64 indices, with -1 outside the mask."""
        check_width(self, x, self.in_features)
        check_mask(mask, x.shape[:-1])
        self.observe(x, mask)
        index = nearest_codewords(x, self.centers)[..., 0]
        return index if mask is None else torch.where(mask, index, -1)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_codewords}"


def initial_codewords(in_features: int, num_codewords: int, random: bool) -> Tensor:
    """Zeros, or random codewords, scaled so that soft assignments are neither uniform nor one-hot."""
    if in_features < 1 or num_codewords < 1:
        raise ValueError(f"A codebook needs a feature and a codeword at least, got {in_features} and {num_codewords}.")
    shape = (num_codewords, in_features)
    return torch.randn(shape) * min(1.0, 2 * in_features**-0.5) if random else torch.zeros(shape)
