"""A codebook of Gaussians."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.codebooks.mixture import log_densities, posteriors
from ssnet_torch.functional.codebooks.mixture_fitting import gaussian_mixture
from ssnet_torch.functional.core.checks import check_mask, check_width
from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.nn.codebooks.kmeans import initial_codewords
from ssnet_torch.nn.fittable import Fittable


class GaussianMixture(Fittable):
    """A diagonal mixture fitted by EM. It maps ``(B, N, C)`` or ``(B, C)`` rows to their K posteriors.

    ``variances`` and ``priors`` are stored as logarithms, so that they stay valid under training.

    Args:
        in_features: C.
        num_components: K.
        iterations: The most steps of EM.
        variance_floor: The least variance in fitting. It shrinks with the rows' mean variance where that is under 1.
        trainable: Whether gradients go on to train the fitted values.
        random_start: Whether it starts from a random mixture that suits rows of unit variance, instead of an error.
        max_samples: The most rows that :func:`ssnet_torch.fit` gathers.

    Example:
        >>> rows = torch.randn(100, 8)
        >>> GaussianMixture(8, 4).fit(rows)(rows).shape
        torch.Size([100, 4])
    """

    def __init__(
        self,
        in_features: int,
        num_components: int,
        *,
        iterations: int = 100,
        variance_floor: float = 1e-6,
        trainable: bool = True,
        random_start: bool = False,
        max_samples: int = 100_000,
    ) -> None:
        super().__init__(max_samples=max_samples, random_start=random_start)
        if variance_floor <= 0:
            raise ValueError(f"variance_floor must be positive, got {variance_floor}.")
        self.in_features, self.num_components = in_features, num_components
        self.iterations, self.variance_floor = iterations, variance_floor
        self.means = nn.Parameter(initial_codewords(in_features, num_components, random_start), trainable)
        self.log_variances = nn.Parameter(torch.zeros(num_components, in_features), trainable)
        self.log_priors = nn.Parameter(torch.zeros(num_components), trainable)
        if random_start:
            self.remember_start()

    @property
    def variances(self) -> Tensor:
        """``(K, C)``, positive."""
        return widen(self.log_variances).clamp(-60, 60).exp()

    @property
    def priors(self) -> Tensor:
        """``(K,)``, summing to one."""
        return widen(self.log_priors).softmax(0)

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        check_width(self, rows, self.in_features)
        means, variances, priors = gaussian_mixture(
            rows, self.num_components, generator, iterations=self.iterations, variance_floor=self.variance_floor
        )
        self.means.copy_(means)
        self.log_variances.copy_(variances.log())
        self.log_priors.copy_(priors.log())

    def _log_densities(self, x: Tensor, mask: Tensor | None) -> Tensor:
        check_width(self, x, self.in_features)
        check_mask(mask, x.shape[:-1])
        self.observe(x, mask)
        return log_densities(masked(x, mask), self.means, self.variances, self.priors)

    def log_likelihood(self, x: Tensor) -> Tensor:
        """The log density of each row."""
        return self._log_densities(x, None).logsumexp(-1)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return masked(posteriors(self._log_densities(x, mask)), mask)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_components}"
