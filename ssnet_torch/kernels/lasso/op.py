"""Solve the lasso exactly for many rows against one dictionary, and differentiate the solution."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.kernels.operators import differentiable, differentiable_as, operator


def _slots(dictionary: Tensor) -> int:
    """A solution uses at most C atoms, and the search for it one more."""
    return min(dictionary.shape[0], dictionary.shape[1] + 1)


def _epsilon(x: Tensor) -> float:
    """The relative rounding error of the atoms' dot products."""
    return 16 * torch.finfo(x.dtype).eps


@operator
def lasso_forward(x: Tensor, dictionary: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """``(M, T)`` weights, and their atoms, that minimise ``|x - code @ dictionary|^2 / 2 + alpha * |code|_1``.

    The slots in use come first, and the others have the weight zero. The search branches at every step, so it runs on
    the CPU whatever the device. Iterations that suit a GPU stop far from the optimum on correlated atoms.
    """
    from ssnet_torch.kernels.lasso.cpu import solve_rows
    from ssnet_torch.kernels.threads import parallel_for

    rows, atoms = x.cpu(), dictionary.cpu()
    gram, values = atoms @ atoms.T, rows.new_zeros(len(x), _slots(dictionary))
    index = torch.zeros_like(values, dtype=torch.int64)
    for chunk, *out in zip(*(part.split(1024) for part in (rows, index, values)), strict=True):
        parallel_for(solve_rows, len(chunk), chunk @ atoms.T, gram, alpha, _epsilon(x), *out)
    return values.to(x.device), index.to(x.device)


@lasso_forward.register_fake
def _(x: Tensor, dictionary: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    shape = (x.shape[0], _slots(dictionary))
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def lasso_backward(grad: Tensor, x: Tensor, dictionary: Tensor, values: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """On its support a code solves ``code @ atoms @ atoms.T = x @ atoms.T - alpha * sign(code)``."""
    width = 1 + int((values.ne(0).any(0) * torch.arange(index.shape[1], device=x.device)).max())
    parts = grad[:, :width], x, index[:, :width], values[:, :width]
    grad_x, grad_dictionary = [], dictionary.new_zeros(dictionary.shape)
    with torch.autocast(x.device.type, enabled=False):
        for upstream, rows, atoms, code in zip(
            *(p.split(1 + 2**22 // (width * x.shape[1])) for p in parts), strict=True
        ):
            used = (code != 0)[..., None]
            support = dictionary[atoms] * used
            gram = support @ support.mT
            gram = gram + torch.diag_embed(_epsilon(x) * gram.diagonal(dim1=1, dim2=2) + ~used[..., 0])
            adjoint = torch.cholesky_solve(upstream[..., None] * used, torch.linalg.cholesky_ex(gram).L)
            pull, residual = adjoint.mT @ support, rows[:, None] - code[:, None] @ support
            grad_x.append(pull[:, 0])
            update = (adjoint * residual - code[..., None] * pull).flatten(0, 1)
            grad_dictionary = grad_dictionary.index_add(0, atoms.flatten(), update)
    return torch.cat(grad_x), grad_dictionary


_backward_op = operator(lasso_backward)
_backward_op.register_fake(lambda grad, x, dictionary, *_: (x.new_empty(x.shape), x.new_empty(dictionary.shape)))
_gradient = differentiable_as(_backward_op, lasso_backward)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:2], *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradient(grad, *ctx.saved_tensors), None


lasso = differentiable(lasso_forward, _save, _backward)
