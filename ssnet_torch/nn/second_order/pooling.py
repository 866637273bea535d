"""Second-order pooling as a stage over local features, and as a drop-in for global average pooling."""

from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.checks import check_width
from ssnet_torch.functional.core.normalize import l2_normalize, power_normalize
from ssnet_torch.functional.regions.rows import weigh_outer_products
from ssnet_torch.functional.second_order.matrix import matrix_log, matrix_sqrt
from ssnet_torch.functional.second_order.pooling import (
    second_order_log1p,
    second_order_max,
    second_order_sqrt,
    unit_rms,
)
from ssnet_torch.functional.second_order.symmetric import upper
from ssnet_torch.nn.features.pca import PCA
from ssnet_torch.nn.pool_input import as_rows, relative_weights
from ssnet_torch.nn.second_order.descriptors import Sketch


class MatrixLog(nn.Module):
    """``logm(A + eps * I)`` of ``(B, C, C)`` matrices. See :func:`~ssnet_torch.functional.matrix_log`.

    Example:
        >>> MatrixLog(eps=1.0)(torch.ones(1, 1, 1))
        tensor([[[0.6931]]])
    """

    def __init__(self, eps: float = 1e-3) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, a: Tensor) -> Tensor:
        return matrix_log(a, self.eps)


class MatrixSqrt(nn.Module):
    """``sqrtm(A)`` of ``(B, C, C)`` matrices. See :func:`~ssnet_torch.functional.matrix_sqrt`.

    Example:
        >>> MatrixSqrt()(torch.full((1, 1, 1), 9.0))
        tensor([[[3.]]])
    """

    def __init__(self, iterations: int | None = None) -> None:
        super().__init__()
        self.iterations = iterations

    def forward(self, a: Tensor) -> Tensor:
        return matrix_sqrt(a, self.iterations)


class SecondOrder(nn.Module):
    """Pool ``(B, N, D)`` features into ``(B, F)`` unit descriptors of their outer products (SSNet Eq. 27-32).

    The result does not depend on the scale of an image's features. An image with no features gives zeros.

    Args:
        in_features: D.
        mode: ``"sqrt"`` or ``"log"`` of the mean outer product, or the element-wise ``"max"``.
        iterations: Newton-Schulz steps for ``"sqrt"``. None is exact, by eigendecomposition.
        eps: The ridge for ``"log"``, as a fraction of the mean eigenvalue. The constant ``log(eps) * I`` is left out.
        alpha: The exponent of power normalisation. By default 0.5 for ``"max"``, and 1 (none) for the others.
        frobenius: Whether entries off the diagonal count twice in dot products, as they do in the whole matrix.
            False gives the paper's plain upper triangle.
        out_features: F, to sketch the ``D * (D + 1) / 2`` entries down to a compact width.
        seed: Of the sketch.

    Example:
        >>> SecondOrder(8)(torch.randn(2, 30, 8)).shape
        torch.Size([2, 36])
    """

    def __init__(
        self,
        in_features: int,
        mode: str = "sqrt",
        *,
        iterations: int | None = 4,
        eps: float = 0.1,
        alpha: float | None = None,
        frobenius: bool = True,
        out_features: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if mode not in ("sqrt", "log", "max"):
            raise ValueError(f"Unknown mode {mode!r}: choose 'sqrt', 'log' or 'max'.")
        self.in_features, self.mode, self.iterations, self.eps = in_features, mode, iterations, eps
        self.alpha = (0.5 if mode == "max" else 1.0) if alpha is None else alpha
        self.frobenius = frobenius
        width = in_features * (in_features + 1) // 2
        self.out_features = width if out_features is None else out_features
        self.sketch = nn.Identity() if self.out_features == width else Sketch(width, self.out_features, seed)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        check_width(self, x, self.in_features)
        if self.mode == "sqrt":
            pooled = second_order_sqrt(x, mask, iterations=self.iterations, unit=True)
        elif self.mode == "log":
            pooled = second_order_log1p(x, mask, eps=self.eps, unit=True)
        else:
            pooled = second_order_max(unit_rms(x, mask), mask)
        pooled = power_normalize(pooled, self.alpha)
        if self.frobenius:
            identity = torch.eye(self.in_features, dtype=pooled.dtype, device=pooled.device)
            pooled = pooled * upper((2 - identity).sqrt()[None])
        return l2_normalize(self.sketch(pooled))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, mode={self.mode!r}"


class SecondOrderPool(nn.Module):
    """A drop-in for global average pooling: ``(B, C, H, W)`` maps to ``(B, F)`` unit descriptors.

    It also takes ``(B, N, C)`` tokens and ``(B, C, T, H, W)`` video. A bool ``mask`` and ``weights`` have the input's
    shape without C. A weight of 2 equals the cell given twice, which changes no maximum.

    Args:
        in_channels: C.
        reduce_to: D, the width that a trainable projection narrows the channels to first; None keeps them all.
            It starts random and orthogonal, and :func:`ssnet_torch.fit` sets it to the principal components.
        mode: ``"sqrt"``, ``"log"`` or ``"max"``.
        out_features: F, if it is to be less than ``D * (D + 1) / 2``.
        **settings: The other settings of :class:`SecondOrder`.

    Example:
        >>> pool = SecondOrderPool(512, reduce_to=64)
        >>> pool.out_features, pool(torch.randn(2, 512, 7, 7)).shape
        (2080, torch.Size([2, 2080]))
    """

    def __init__(
        self,
        in_channels: int,
        reduce_to: int | None = 256,
        mode: str = "sqrt",
        *,
        out_features: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        width = in_channels if reduce_to is None else min(in_channels, reduce_to)
        self.reduce = PCA(in_channels, width, random_start=True) if width < in_channels else None
        self.pool = SecondOrder(width, mode, out_features=out_features, **settings)
        self.in_channels, self.out_features = in_channels, self.pool.out_features

    def forward(self, maps: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        x, mask, weights = as_rows(self, maps, self.in_channels, mask, weights)
        x = x if self.reduce is None else self.reduce(x, mask)
        if weights is not None and self.pool.mode != "max":
            x = weigh_outer_products(x, relative_weights(x, mask, weights))
        return self.pool(x, mask)
