"""SSNet Eq. 25 over uneven regions: a loop on the CPU, and elsewhere one solve for each group of similar sizes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ssnet_torch.kernels.gmp.system import closeness, gmp_system, pairs_in, solve
from ssnet_torch.kernels.operators import differentiable, differentiable_as, operator


def _bins(region: Tensor, num_regions: int) -> tuple[Tensor, Tensor]:
    """Each row's bin, and the bins' sizes: all images' regions, then the rows left out, then those out of range."""
    total = len(region) * num_regions
    first = num_regions * torch.arange(len(region), device=region.device)
    bins = torch.where((region >= 0) & (region < num_regions), region + first[:, None], total + (region != -1).long())
    bins = bins.flatten()
    return bins, bins.new_zeros(total + 2).index_add_(0, bins, torch.ones_like(bins))


def _spans(sizes: Tensor, spare: int) -> Iterator[tuple[int, int, int]]:
    """Cut falling sizes into ``(start, stop, padded size)``, so that padding adds at most ``spare`` matrix entries."""
    start = stop = width = waste = 0
    for size, count in zip(*(part.tolist() for part in sizes.unique_consecutive(return_counts=True)), strict=True):
        waste += count * (width**2 - size**2)
        if start == stop or waste > spare:
            if start < stop:
                yield start, stop, width
            start, width, waste = stop, size, 0
        stop += count
    if start < stop:
        yield start, stop, width


def _groups(bins: Tensor, sizes: Tensor, host_sizes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The ``(G, n)`` row numbers and mask of each group. Padding repeats a region's own row, so NaN stays in it."""
    order, starts = bins.argsort(stable=True), sizes.cumsum(0) - sizes
    sizes, by_size = sizes[:-2].sort(descending=True, stable=True)
    sizes, starts = sizes[:, None], starts[by_size, None]
    falling = host_sizes[host_sizes > 0].sort(descending=True).values
    # This much padding is worth about the fixed cost of one more group.
    for start, stop, width in _spans(falling, spare=2**20):
        place, size = torch.arange(width, device=bins.device), sizes[start:stop]
        yield order[starts[start:stop] + place.minimum(size - 1)], place < size


def _blocks(codes: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A group's float64 codes, some regions at a time, which bounds the memory."""
    step = max(1, 2**26 // (rows.shape[1] * codes.shape[1]))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        yield part, torch.embedding(codes, rows[part]).double()


def _gram(codes: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([block @ block.mT for _, block in _blocks(codes, rows)])


def _on_host(sizes: Tensor, num_regions: int) -> Tensor:
    """The regions' sizes, from those of the bins."""
    sizes = sizes.cpu()
    if sizes[-1]:
        raise ValueError(f"Region labels must be -1 or in [0, {num_regions}): pass a larger num_regions, or relabel.")
    return sizes[:-2].clone()


def _loop(name: str, bins: Tensor, sizes: Tensor, inputs: tuple[Any, ...], *others: Tensor) -> None:
    from ssnet_torch.kernels import threads
    from ssnet_torch.kernels.gmp import cpu

    codes, xy, lambda1, lambda2, sigma = inputs
    order, ends = cpu.group(bins.numpy(), sizes.numpy())
    inputs = threads.arrays(codes.flatten(0, 1), xy.flatten(0, 1).double() / (2 * sigma**2), lambda1, lambda2)
    threads.parallel_for(getattr(cpu, name), len(bins) - int(sizes[-2]), order, ends[:-2], inputs, *others)


def gmp_forward(
    codes: Tensor, xy: Tensor, region: Tensor, num_regions: int, lambda1: float, lambda2: float, sigma: float
) -> tuple[Tensor, Tensor]:
    """The ``(B, N)`` float64 weights, and the regions' sizes on the host, which spare the backward a second wait."""
    bins, sizes = _bins(region, num_regions)
    host_sizes = _on_host(sizes, num_regions)
    codes, xy = codes.flatten(0, 1).contiguous(), xy.flatten(0, 1).double()
    weights = xy.new_zeros(region.shape)
    for rows, mask in _groups(bins, sizes, host_sizes):
        matrix, gram = gmp_system(_gram(codes, rows), closeness(xy[rows], sigma), pairs_in(mask), lambda1, lambda2)
        weights.view(-1).index_add_(0, rows.flatten(), solve(matrix, gram.sum(-1)).flatten())
    return weights, host_sizes


forward_op = operator(gmp_forward)


@forward_op.register_kernel("cpu")
def _(codes: Tensor, xy: Tensor, region: Tensor, num_regions: int, *settings: float) -> tuple[Tensor, Tensor]:
    bins, sizes = _bins(region, num_regions)
    weights, host_sizes = codes.new_zeros(region.shape, dtype=torch.float64), _on_host(sizes, num_regions)
    _loop("weigh", bins, sizes, (codes, xy, *settings), weights.view(-1))
    return weights, host_sizes


@forward_op.register_fake
def _(codes: Tensor, xy: Tensor, region: Tensor, num_regions: int, *settings: float) -> tuple[Tensor, Tensor]:
    host_sizes = region.new_empty(region.shape[0] * num_regions, device="cpu")
    return codes.new_empty(region.shape, dtype=torch.float64), host_sizes


def gmp_backward(
    grad: Tensor,
    weights: Tensor,
    host_sizes: Tensor,
    codes: Tensor,
    xy: Tensor,
    region: Tensor,
    num_regions: int,
    lambda1: float,
    lambda2: float,
    sigma: float,
    needs_xy: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of the codes and, if asked for, of the positions. The systems are formed again, not stored."""
    grad_codes, grad_xy = codes.new_zeros(codes.shape), xy.new_zeros(xy.shape)
    codes, xy = codes.flatten(0, 1).contiguous(), xy.flatten(0, 1).double()
    for rows, mask in _groups(*_bins(region, num_regions), host_sizes):
        near = closeness(xy[rows], sigma)
        matrix, gram = gmp_system(_gram(codes, rows), near, pairs_in(mask), lambda1, lambda2)
        w = torch.where(mask, weights.take(rows), 0)
        u = solve(matrix, torch.where(mask, grad.take(rows), 0))
        gram_w, gram_u = (gram @ torch.stack([w, u], dim=-1)).unbind(-1)
        # The gradient of K, made symmetric, is u p' + p u' - (K u) w' - w (K u)': of rank four.
        p = mask.double() - gram_w - lambda1 * w
        left, right = torch.stack([u, p, -gram_u, -w], dim=-1), torch.stack([p, u, w, gram_u], dim=-2)
        for part, block in _blocks(codes, rows):
            update = (left[part] @ (right[part] @ block)).to(codes.dtype)
            grad_codes.view_as(codes).index_add_(0, rows[part].flatten(), update.flatten(0, 1))
        if needs_xy:
            pull = (u[:, :, None] * w[:, None] + w[:, :, None] * u[:, None]) * near * (lambda2 / (2 * sigma**2))
            update = (pull[..., None] * (xy[rows][:, :, None] - xy[rows][:, None]).sign()).sum(2)
            grad_xy.view_as(xy).index_add_(0, rows.flatten(), update.flatten(0, 1).to(grad_xy.dtype))
    return grad_codes, grad_xy


backward_op = operator(gmp_backward)
_gradient = differentiable_as(backward_op, gmp_backward)


@backward_op.register_kernel("cpu")
def _(grad: Tensor, weights: Tensor, _: Tensor, codes: Tensor, xy: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    region, num_regions, lambda1, lambda2, sigma, needs_xy = rest
    grad_codes, grad_xy = codes.new_zeros(codes.shape), xy.new_zeros(xy.shape, dtype=torch.float64)
    outputs = grad_codes.flatten(0, 1), grad_xy.flatten(0, 1)[: None if needs_xy else 0]
    inputs = codes, xy, lambda1, lambda2, sigma
    _loop("differentiate", *_bins(region, num_regions), inputs, weights.flatten(), grad.flatten(), *outputs)
    return grad_codes, (grad_xy / (2 * sigma**2)).to(xy.dtype)


@backward_op.register_fake
def _(grad: Tensor, weights: Tensor, sizes: Tensor, codes: Tensor, xy: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return codes.new_empty(codes.shape), xy.new_empty(xy.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:3])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, grad: Tensor, _sizes: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradient(grad, *ctx.saved_tensors, *ctx.settings, ctx.needs_input_grad[1]), *[None] * 5


gmp_weights = differentiable(forward_op, _save, _backward)
