"""Sparse coding against a dictionary."""

from torch import Tensor

from ssnet_torch.functional.codebooks.codes import expand_codes
from ssnet_torch.functional.core.checks import check_rows
from ssnet_torch.functional.core.masks import masked, nan_unless_finite
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.kernels.lasso.op import lasso


def sparse_code(x: Tensor, dictionary: Tensor, alpha: float = 0.15, mask: Tensor | None = None) -> Tensor:
    """``(B, N, K)`` codes that minimise ``|x - code @ dictionary|^2 / 2 + alpha * |code|_1``.

    They are exact, and are found on the CPU whatever the device. Gradients are those of the solution.

    Args:
        x: ``(B, N, C)``.
        dictionary: ``(K, C)`` atoms.
        alpha: The penalty, in the units of ``x``. The default suits rows of unit length.
        mask: ``(B, N)`` bool; the other rows give zeros.

    Example:
        >>> import torch
        >>> sparse_code(torch.tensor([[[1.0, -0.1]]]), torch.eye(2), alpha=0.25)
        tensor([[[0.7500, 0.0000]]])
    """
    check_rows(x, dictionary.shape[-1], mask)
    return expand_codes(*sparse_pairs(masked(x, mask), dictionary, alpha), len(dictionary), mask)


@full_precision
def sparse_pairs(x: Tensor, dictionary: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """:func:`sparse_code` of ``(..., C)`` rows, as ``(..., min(K, C + 1))`` indices and values."""
    if alpha <= 0:
        raise ValueError(f"alpha must be positive, got {alpha}.")
    values, index = lasso(x.flatten(0, -2), dictionary.to(x.dtype), alpha)
    shape = (*x.shape[:-1], index.shape[1])
    return index.view(shape), values.view(shape) + nan_unless_finite(x)
