"""Reduce labelled images to graphs: each region's mean colour, its size and its neighbours."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("ssnet_torch::region_graph", mutates_args=())
def region_graph(images: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """``(B, R, 3)`` mean colours, ``(B, R)`` int64 sizes and ``(B, R + 4, R)`` bool contacts.

    The last four rows of the contacts stand for the image's top, bottom, left and right sides.
    Colours are summed in float64, so that the regions of a plain ground come out equal.
    """
    if images.is_cuda:
        from ssnet_torch.kernels.region_graph_triton import accumulate
    else:
        from ssnet_torch.kernels.region_graph_numba import accumulate

    device = images.device if images.is_cuda else torch.device("cpu")
    sums = torch.zeros(len(images), count, 4, dtype=torch.float64, device=device)
    contacts = torch.zeros(len(images), count + 4, count, dtype=torch.bool, device=device)
    accumulate(images.to(device).contiguous(), labels.to(device).contiguous(), sums, contacts)
    colors = (sums[..., :3] / sums[..., 3:].clamp(min=1)).to(images.dtype)
    return colors.to(images.device), sums[..., 3].long().to(images.device), contacts.to(images.device)


@region_graph.register_fake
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


region_graph.register_autograd(_backward, setup_context=_save)
