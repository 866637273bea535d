"""Products with a block-sparse matrix, as one small product for each column of blocks.

The matrix has M rows of K blocks of width W. Its P blocks that are not zero are the ``(P, W)`` ``terms``, which lie in
the ``(P,)`` ``rows`` and the ``(P,)`` ``columns``, sorted by column. Reading the columns' sizes synchronises once.
These are operators, although in plain torch, so that a traced model is not fixed to those sizes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ssnet_torch.kernels.operators import differentiable, differentiable_as, operator


def _by_column(columns: Tensor, count: int, *parts: Tensor) -> Iterator[tuple[Tensor, ...]]:
    sizes = columns.bincount(minlength=count).tolist()
    return zip(*(part.split(sizes) for part in parts), strict=True)


@operator
def block_matmul(terms: Tensor, rows: Tensor, columns: Tensor, weight: Tensor, num_rows: int) -> Tensor:
    """``(M, D)``: the matrix times ``(K, W, D)`` weights."""
    out = terms.new_zeros(num_rows, weight.shape[2])
    for block, (values, places) in zip(weight, _by_column(columns, len(weight), terms, rows), strict=True):
        out.index_add_(0, places, values @ block)
    return out


def transposed_block_product(terms: Tensor, rows: Tensor, columns: Tensor, other: Tensor, num_columns: int) -> Tensor:
    """``(K, W, D)``: the matrix's transpose times an ``(M, D)`` one."""
    parts = _by_column(columns, num_columns, terms, rows)
    return torch.stack([values.T @ other.index_select(0, places) for values, places in parts])


def sampled_block_product(other: Tensor, rows: Tensor, columns: Tensor, weight: Tensor) -> Tensor:
    """``(P, W)``: the given blocks of an ``(M, D)`` matrix times the weights' transpose."""
    parts = zip(weight, _by_column(columns, len(weight), rows), strict=True)
    return torch.cat([other.index_select(0, places) @ block.T for block, (places,) in parts])


_transposed, _sampled = operator(transposed_block_product), operator(sampled_block_product)
block_matmul.register_fake(lambda terms, rows, columns, weight, count: terms.new_empty(count, weight.shape[2]))
_transposed.register_fake(lambda terms, rows, _, other, count: terms.new_empty(count, terms.shape[1], other.shape[1]))
_sampled.register_fake(lambda other, rows, columns, weight: other.new_empty(rows.shape[0], weight.shape[1]))
_weight_gradient = differentiable_as(_transposed, transposed_block_product)
_terms_gradient = differentiable_as(_sampled, sampled_block_product)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (terms, rows, columns, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    grad_terms = _terms_gradient(grad, rows, columns, weight) if wanted[0] else None
    grad_weight = _weight_gradient(terms, rows, columns, grad, weight.shape[0]) if wanted[3] else None
    return grad_terms, None, None, grad_weight, None


block_product = differentiable(block_matmul, _save, _backward)
