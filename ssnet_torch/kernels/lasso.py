"""Solve the lasso for many rows against one dictionary, and differentiate the solution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_STEPS = 300


def _slots(dictionary: Tensor) -> int:
    """A solution uses at most C atoms, and the search for it one more."""
    return min(dictionary.shape[0], dictionary.shape[1] + 1)


def _epsilon(x: Tensor) -> float:
    """The relative rounding error of the atoms' dot products."""
    return 16 * torch.finfo(x.dtype).eps


def lasso_by_admm(x: Tensor, dictionary: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """``(M, T)`` weights, and their atoms, that minimise ``|x - code @ dictionary|^2 / 2 + alpha * |code|_1``.

    Unused slots have the weight zero. It takes a fixed number of over-relaxed steps, which need only products.
    """
    tiny = torch.finfo(x.dtype).tiny
    # On these axes the steps' system is diagonal, so each row can have a penalty rho of its own.
    spread, axes = torch.linalg.eigh((dictionary.T @ dictionary).nan_to_num(0, 0, 0))
    atoms, square = dictionary @ axes, dictionary.square().sum(1).mean().clamp(min=tiny)
    indices, values = [], []
    for chunk in x.split(max(1, 2**24 // len(dictionary))):
        # The steps converge quickest with rho in proportion to alpha, as a share of the value that leaves no code.
        rho = 10 * square * (alpha / (chunk.norm(dim=1, keepdim=True) * square.sqrt())).clamp(max=1)
        # In units of alpha / rho the shrinkage is a constant.
        unit, inverse = alpha / rho, 1 / (spread.clamp(min=0) + rho)
        target, state = chunk @ axes / unit, chunk.new_zeros(len(chunk), len(dictionary))
        for _ in range(_STEPS):
            dual = state.clamp(-1, 1)
            residual = torch.addmm(target, state.sub(dual, alpha=2), atoms, alpha=-1)
            state.sub_(dual, alpha=1.8).addmm_(residual.mul_(inverse), atoms.T, alpha=1.8)
        codes = F.softshrink(state, 1) * unit
        indices.append(codes.abs().topk(_slots(dictionary)).indices)
        values.append(codes.gather(1, indices[-1]))
    return torch.cat(values), torch.cat(indices)


lasso = torch.library.custom_op("ssnet_torch::lasso", lasso_by_admm, mutates_args=())


@lasso.register_kernel("cpu")
def _(x: Tensor, dictionary: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    from ssnet_torch.kernels.lasso_numba import solve_rows
    from ssnet_torch.kernels.threads import parallel_for

    x, dictionary = x.detach(), dictionary.detach()
    gram, epsilon = dictionary @ dictionary.T, _epsilon(x)
    values = x.new_zeros(len(x), _slots(dictionary))
    index = torch.zeros_like(values, dtype=torch.int64)
    for chunk, *out in zip(*(part.split(1024) for part in (x, index, values)), strict=True):
        parallel_for(solve_rows, len(chunk), chunk @ dictionary.T, gram, alpha, epsilon, *out)
    return values, index


@lasso.register_fake
def _(x: Tensor, dictionary: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    shape = (x.shape[0], _slots(dictionary))
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def backward_in_torch(
    grad: Tensor, x: Tensor, dictionary: Tensor, values: Tensor, index: Tensor
) -> tuple[Tensor, Tensor]:
    """On its support a code solves ``code @ atoms @ atoms.T = x @ atoms.T - alpha * sign(code)``."""
    grad_x, grad_dictionary = [], dictionary.new_zeros(dictionary.shape)
    size = max(1, 2**22 // (index.shape[1] * x.shape[1]))
    with torch.autocast(x.device.type, enabled=False):
        for upstream, rows, atoms, code in zip(*(part.split(size) for part in (grad, x, index, values)), strict=True):
            used = (code != 0)[..., None]
            support = dictionary[atoms] * used
            gram = support @ support.mT
            gram.diagonal(dim1=1, dim2=2).mul_(1 + _epsilon(x)).add_(~used[..., 0])
            adjoint = torch.cholesky_solve(upstream[..., None] * used, torch.linalg.cholesky_ex(gram).L)
            pull, residual = adjoint.mT @ support, rows[:, None] - code[:, None] @ support
            grad_x.append(pull[:, 0])
            grad_dictionary.index_add_(0, atoms.flatten(), (adjoint * residual - code[..., None] * pull).flatten(0, 1))
    return torch.cat(grad_x), grad_dictionary


_lasso_backward = torch.library.custom_op("ssnet_torch::lasso_backward", backward_in_torch, mutates_args=())


@_lasso_backward.register_kernel("cpu")
def _(grad: Tensor, x: Tensor, dictionary: Tensor, values: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    from ssnet_torch.kernels.lasso_numba import differentiate_rows
    from ssnet_torch.kernels.threads import parallel_for

    with torch.autocast("cpu", enabled=False):
        gram = dictionary.detach() @ dictionary.detach().T
    gram.diagonal().mul_(1 + _epsilon(x))
    grad_x, pieces = x.new_zeros(x.shape), x.new_zeros(torch.get_num_threads(), *dictionary.shape)
    parallel_for(differentiate_rows, len(pieces), grad, x, dictionary, values, index, gram, _epsilon(x), grad_x, pieces)
    return grad_x, pieces.sum(0)


@_lasso_backward.register_fake
def _(grad: Tensor, x: Tensor, dictionary: Tensor, values: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), dictionary.new_empty(dictionary.shape)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:2], *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_lasso_backward(grad, *ctx.saved_tensors), None


lasso.register_autograd(_backward, setup_context=_save)
