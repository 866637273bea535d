"""Reduce labelled images to graphs: each region's mean colour, its size and its neighbours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssnet_torch.kernels.operators import differentiable, operator, run_loops


@operator
def region_graph_forward(images: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """``(B, R, 3)`` mean colours, ``(B, R)`` int64 sizes and ``(B, R + 4, R)`` bool contacts.

    The last four rows of the contacts stand for the image's top, bottom, left and right sides.
    Colours are summed in float64, so that the regions of a plain ground come out equal.
    """
    return run_loops("region_graph", "region_graph", images.contiguous(), labels.contiguous(), count)


def gather_graph(accumulate: Callable[..., None], images: Tensor, labels: Tensor, count: int) -> tuple[Tensor, ...]:
    """The graph, from a loop that adds up each region's colours and size, and marks its contacts."""
    sums = images.new_zeros(len(images), count, 4, dtype=torch.float64)
    contacts = images.new_zeros(len(images), count + 4, count, dtype=torch.bool)
    accumulate(images, labels, sums, contacts)
    return (sums[..., :3] / sums[..., 3:].clamp(min=1)).to(images.dtype), sums[..., 3].long(), contacts


@region_graph_forward.register_fake
def _(images: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    batch = images.shape[0]
    contacts = images.new_empty(batch, count + 4, count, dtype=torch.bool)
    return images.new_empty(batch, count, 3), images.new_empty(batch, count, dtype=torch.int64), contacts


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], output[1])


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor, None, None]:
    labels, sizes = ctx.saved_tensors
    shares = grad.mT / sizes[:, None].clamp(min=1)
    return shares.gather(2, labels.flatten(1)[:, None].expand(-1, 3, -1)).unflatten(2, labels.shape[1:]), None, None


region_graph = differentiable(region_graph_forward, _save, _backward)
