"""Hard and soft assignment to codewords."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.codebooks.codes import expand_codes
from ssnet_torch.functional.codebooks.mixture import lift
from ssnet_torch.functional.core.checks import check_rows
from ssnet_torch.functional.core.masks import masked, nan_unless_finite
from ssnet_torch.functional.core.precision import full_precision, widen
from ssnet_torch.functional.core.products import matmul


def check_neighbors(neighbors: int, num_codewords: int) -> None:
    """Raise unless a codebook has that many codewords to give."""
    if not 0 < neighbors <= num_codewords:
        raise ValueError(f"Cannot take {neighbors} neighbours among {num_codewords} codewords.")


def nearest_form(codebook: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Nearer codewords score higher in ``(x - center) @ weight.T + bias``. Centring keeps a large offset harmless."""
    center = codebook.detach().mean(0)
    weight = codebook - center
    return center, weight, -0.5 * weight.square().sum(1)


@full_precision
def nearest_codewords(x: Tensor, codebook: Tensor, count: int = 1) -> Tensor:
    """``(..., count)`` int64: each row's nearest codewords in a ``(K, C)`` codebook, nearest first.

    Example:
        >>> nearest_codewords(torch.tensor([[0.9], [4.0]]), torch.tensor([[0.0], [1.0], [5.0]]), 2)
        tensor([[1, 0],
                [2, 1]])
    """
    if codebook.ndim != 2 or x.shape[-1] != codebook.shape[1]:
        raise ValueError(f"Expected a codebook of shape (K, {x.shape[-1]}), got {tuple(codebook.shape)}.")
    check_neighbors(count, len(codebook))
    center, weight, bias = nearest_form(codebook.detach().to(x.dtype))
    indices = []
    # A chunk's scores fit in a CPU's cache, or keep a GPU busy.
    for chunk in x.detach().flatten(0, -2).split(max(1, (2**20 if x.is_cpu else 2**26) // len(codebook))):
        scores = torch.addmm(bias, chunk - center, weight.T)
        indices.append((scores.max(1, keepdim=True) if count == 1 else scores.topk(count)).indices)
    return torch.cat(indices).view(*x.shape[:-1], count)


@full_precision
def hard_pairs(x: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    """:func:`hard_assign` as ``(B, N, 1)`` indices and values."""
    return nearest_codewords(x, codebook), 1 + nan_unless_finite(x)


def hard_assign(x: Tensor, codebook: Tensor, mask: Tensor | None = None) -> Tensor:
    """``(B, N, K)`` one-hot codes of ``(B, N, C)`` rows' nearest codewords. They have no gradient.

    Example:
        >>> hard_assign(torch.tensor([[[0.9]]]), torch.tensor([[0.0], [1.0], [5.0]]))
        tensor([[[0., 1., 0.]]])
    """
    check_rows(x, codebook.shape[-1], mask)
    return expand_codes(*hard_pairs(x, codebook), len(codebook), mask)


@full_precision
def soft_pairs(x: Tensor, codebook: Tensor, sigma: float | Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """:func:`soft_assign` among the nearest codewords, as ``(B, N, neighbors)`` indices and values."""
    index, codebook = nearest_codewords(x, codebook, neighbors), codebook.to(x.dtype)
    distances = torch.stack(
        [(x - F.embedding(column, codebook)).square().sum(-1) for column in index.unbind(-1)], dim=-1
    )
    return index, (distances / (-2 * sigma**2)).softmax(-1)


@full_precision
def soft_assign(
    x: Tensor, codebook: Tensor, sigma: float | Tensor, mask: Tensor | None = None, *, neighbors: int | None = None
) -> Tensor:
    """``(B, N, K)`` membership probabilities under Gaussians of deviation ``sigma`` about the codewords.

    Args:
        x: ``(B, N, C)``.
        codebook: ``(K, C)``.
        sigma: In the units of ``x``.
        mask: ``(B, N)`` bool; the other rows give zeros.
        neighbors: Share each row among only this many of its nearest codewords.

    Example:
        >>> soft_assign(torch.tensor([[[1.0]]]), torch.tensor([[0.0], [2.0]]), sigma=1.0)
        tensor([[[0.5000, 0.5000]]])
    """
    check_rows(x, codebook.shape[-1], mask)
    x, codebook = masked(x, mask), codebook.to(x.dtype)
    if neighbors is not None:
        return expand_codes(*soft_pairs(x, codebook, sigma, neighbors), len(codebook), mask)
    center, weight = soft_form(codebook, sigma)
    return masked(matmul(lift(x, center, squares=False), weight.T).softmax(-1), mask)


def soft_form(codebook: Tensor, sigma: float | Tensor) -> tuple[Tensor, Tensor]:
    """Soft assignments are the softmax of ``cat([x - center, 1]) @ weight.T``."""
    center, weight, bias = nearest_form(codebook)
    return center, torch.cat([weight, bias[:, None]], dim=1) / widen(sigma) ** 2
