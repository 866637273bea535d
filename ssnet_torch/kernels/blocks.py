"""Products with a block-sparse matrix, as one small product for each column of blocks.

The matrix has M rows of K blocks of width W. Its P blocks that are not zero are the ``(P, W)`` ``terms``, which lie in
the ``(P,)`` ``rows`` and the ``(P,)`` ``columns``, sorted by column. Reading the columns' sizes synchronises once.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _by_column(columns: Tensor, count: int, *parts: Tensor) -> Iterator[tuple[Tensor, ...]]:
    sizes = columns.bincount(minlength=count).tolist()
    return zip(*(part.split(sizes) for part in parts), strict=True)


@torch.library.custom_op("ssnet_torch::block_product", mutates_args=())
def block_product(terms: Tensor, rows: Tensor, columns: Tensor, weight: Tensor, num_rows: int) -> Tensor:
    """``(M, D)``: the matrix times ``(K, W, D)`` weights."""
    out = terms.new_zeros(num_rows, weight.shape[2])
    if terms.is_cpu and terms.dtype == torch.float32:
        from ssnet_torch.kernels.blocks_numba import COLUMNS, add_products
        from ssnet_torch.kernels.threads import parallel_for

        edges = torch.searchsorted(columns.contiguous(), torch.arange(len(weight) + 1))
        parallel_for(add_products, -(-weight.shape[2] // COLUMNS), terms, rows, edges, weight, out)
        return out
    for block, (values, places) in zip(weight, _by_column(columns, len(weight), terms, rows), strict=True):
        out.index_add_(0, places, values @ block)
    return out


@torch.library.custom_op("ssnet_torch::transposed_block_product", mutates_args=())
def transposed_block_product(terms: Tensor, rows: Tensor, columns: Tensor, other: Tensor, num_columns: int) -> Tensor:
    """``(K, W, D)``: the matrix's transpose times an ``(M, D)`` one."""
    out = terms.new_empty(num_columns, terms.shape[1], other.shape[1])
    for block, (values, places) in zip(out, _by_column(columns, num_columns, terms, rows), strict=True):
        torch.mm(values.T, other.index_select(0, places), out=block)
    return out


@torch.library.custom_op("ssnet_torch::sampled_block_product", mutates_args=())
def _sampled_block_product(other: Tensor, rows: Tensor, columns: Tensor, weight: Tensor) -> Tensor:
    """``(P, W)``: the given blocks of an ``(M, D)`` matrix times the weights' transpose."""
    out = other.new_empty(len(rows), weight.shape[1])
    for block, (values, places) in zip(weight, _by_column(columns, len(weight), out, rows), strict=True):
        torch.mm(other.index_select(0, places), block.T, out=values)
    return out


@block_product.register_fake
def _(terms: Tensor, rows: Tensor, columns: Tensor, weight: Tensor, num_rows: int) -> Tensor:
    return terms.new_empty(num_rows, weight.shape[2])


@transposed_block_product.register_fake
def _(terms: Tensor, rows: Tensor, columns: Tensor, other: Tensor, num_columns: int) -> Tensor:
    return terms.new_empty(num_columns, terms.shape[1], other.shape[1])


@_sampled_block_product.register_fake
def _(other: Tensor, rows: Tensor, columns: Tensor, weight: Tensor) -> Tensor:
    return other.new_empty(rows.shape[0], weight.shape[1])


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    terms, rows, columns, weight = ctx.saved_tensors
    wanted = ctx.needs_input_grad
    grad_terms = _sampled_block_product(grad, rows, columns, weight) if wanted[0] else None
    grad_weight = transposed_block_product(terms, rows, columns, grad, weight.shape[0]) if wanted[3] else None
    return grad_terms, None, None, grad_weight, None


block_product.register_autograd(_backward, setup_context=_save)
