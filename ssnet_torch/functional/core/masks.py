"""Keep padding out of a result, and NaN in it."""

import torch
from torch import Tensor


def eager_on_cpu(x: Tensor) -> bool:
    """Whether values can be read: without waiting for a GPU, and outside tracing and ``torch.func``."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    return x.is_cpu and not traced


def masked(rows: Tensor, mask: Tensor | None) -> Tensor:
    """``(..., C)`` rows, with zeros outside the ``(...)`` mask."""
    if mask is None:
        return rows
    if eager_on_cpu(rows):
        if mask.all():
            return rows
        # This selects as `where` does, which the CPU does not vectorise and which then costs as much as a product.
        return torch.ops.aten.threshold_backward(rows, mask[..., None].to(rows.dtype), 0)
    return torch.where(mask[..., None], rows, 0)


def count_rows(rows: Tensor, mask: Tensor | None) -> Tensor:
    """How many of each image's ``(B, N, C)`` rows count, but at least one, as floats that broadcast over the rows."""
    if mask is None:
        return rows.new_full((1, 1, 1), rows.shape[1]).clamp(min=1)
    return mask.sum(1).clamp(min=1).to(rows.device, rows.dtype)[:, None, None]


def nan_unless_finite(rows: Tensor) -> Tensor:
    """``(..., 1)``: zero for finite rows and NaN for the others, to add where choosing among values would hide NaN."""
    total = rows.detach().sum(-1, keepdim=True)
    # Inductor would fold a product with zero away.
    return total - total
