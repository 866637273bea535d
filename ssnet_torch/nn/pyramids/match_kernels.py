"""Kernels as modules that map ``(n, F)`` and ``(m, F)`` descriptors to ``(n, m)`` similarities."""

from collections.abc import Sequence

from torch import Tensor, nn

from ssnet_torch.functional.pyramids.match_kernels import chi2_kernel, intersection_kernel, linear_kernel


class IntersectionKernel(nn.Module):
    """``(n, F)`` and ``(m, F)`` to ``(n, m)``. See :func:`~ssnet_torch.functional.intersection_kernel`.

    Example:
        >>> import torch
        >>> IntersectionKernel()(torch.tensor([[0.5, 0.5]]), torch.tensor([[0.25, 0.75]]))
        tensor([[0.7500]])
    """

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return intersection_kernel(a, b)


class LinearKernel(nn.Module):
    """``(n, F)`` and ``(m, F)`` to ``(n, m)``. See :func:`~ssnet_torch.functional.linear_kernel`.

    Example:
        >>> import torch
        >>> LinearKernel()(torch.ones(1, 3), torch.ones(2, 3))
        tensor([[3., 3.]])
    """

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return linear_kernel(a, b)


class Chi2Kernel(nn.Module):
    """``(n, F)`` and ``(m, F)`` to ``(n, m)``. See :func:`~ssnet_torch.functional.chi2_kernel`.

    The default ``gamma`` suits rows that sum to 1.

    Example:
        >>> import torch
        >>> Chi2Kernel(gamma=0.5)(torch.eye(2)[:1], torch.eye(2))
        tensor([[1.0000, 0.3679]])
    """

    def __init__(self, gamma: float = 1.0) -> None:
        super().__init__()
        if gamma <= 0:
            raise ValueError(f"gamma must be positive, got {gamma}.")
        self.gamma = gamma

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return chi2_kernel(a, b, self.gamma)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}"


class KernelSum(nn.Module):
    """A weighted sum of kernels, each over its own slice of descriptors that were joined end to end.

    Args:
        kernels: One module for each slice.
        widths: The slices' widths, which add up to F.
        weights: Non-negative factors; by default the kernels are averaged.

    Example:
        >>> import torch
        >>> rows = torch.tensor([[1.0, 2.0, 3.0]])
        >>> KernelSum([IntersectionKernel(), LinearKernel()], widths=[2, 1])(rows, rows)
        tensor([[6.]])
    """

    def __init__(
        self, kernels: Sequence[nn.Module], widths: Sequence[int], weights: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        self.kernels, self.widths = nn.ModuleList(kernels), list(widths)
        self.weights = [1 / len(kernels) for _ in kernels] if weights is None else list(weights)
        if not 0 < len(kernels) == len(self.widths) == len(self.weights) or min(self.weights) < 0:
            raise ValueError(
                "KernelSum needs one or more kernels, each with a width and a non-negative weight; "
                f"got {len(kernels)} kernels, widths {self.widths} and weights {self.weights}."
            )

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if not a.shape[-1] == b.shape[-1] == sum(self.widths):
            raise ValueError(f"Expected rows of width {sum(self.widths)}, got {tuple(a.shape)} and {tuple(b.shape)}.")
        parts = zip(self.kernels, self.weights, a.split(self.widths, -1), b.split(self.widths, -1), strict=True)
        terms = [weight * kernel(x, y) for kernel, weight, x, y in parts]
        return sum(terms[1:], terms[0])

    def extra_repr(self) -> str:
        return f"widths={self.widths}, weights={self.weights}"
