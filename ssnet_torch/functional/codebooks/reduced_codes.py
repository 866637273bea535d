"""Principal components of codes that are too wide to hold densely."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssnet_torch.functional.core.pca import principal_components
from ssnet_torch.kernels.blocks.op import block_product, transposed_block_product

_STEPS = 3

Blocks = tuple[Tensor, Tensor, Tensor]
"""Codes as their ``(P, W)`` blocks that are not zero, with the row and the codeword of each, sorted by codeword."""


def block_components(chunks: Sequence[tuple[Blocks, int]], num_codewords: int, count: int) -> Tensor:
    """``(K, W, count)`` leading components of codes, given as chunks with their numbers of rows.

    Codes have few blocks, so their second moment is nearly block diagonal. The leading components of its diagonal
    blocks therefore start a subspace iteration close to its end. Components past the rank are zero.
    """
    terms = chunks[0][0][0]
    width = terms.shape[1]
    moments = terms.new_zeros(num_codewords, width, width)
    for (terms, _, columns), _ in chunks:
        own = torch.arange(len(terms), device=terms.device)
        moments += transposed_block_product(terms, own, columns, terms, num_codewords)
    values, vectors = torch.linalg.eigh(moments)
    best = values.flatten().topk(min(values.numel(), count + 64)).indices
    basis = terms.new_zeros(num_codewords, width, len(best))
    basis[best // width, :, torch.arange(len(best), device=best.device)] = vectors[best // width, :, best % width]
    for step in range(_STEPS):
        if step:
            basis = torch.linalg.qr(basis.flatten(0, 1)).Q.contiguous().view_as(basis)
        image = torch.zeros_like(basis)
        for blocks, size in chunks:
            image += transposed_block_product(*blocks, block_product(*blocks, basis, size), num_codewords)
        basis = image
    return principal_components(basis.flatten(0, 1).T, count)[0].T.reshape(num_codewords, width, count)
