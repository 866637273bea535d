"""Keep padding out of a result, and NaN in it."""

import torch
from torch import Tensor


def masked(rows: Tensor, mask: Tensor | None) -> Tensor:
    """``(..., C)`` rows, with zeros outside the ``(...)`` mask."""
    if mask is None:
        return rows
    if rows.is_cpu and not torch.compiler.is_compiling():
        # This selects as `where` does, which the CPU does not vectorise and which then costs as much as a product.
        return torch.ops.aten.threshold_backward(rows, mask[..., None].to(rows.dtype), 0)
    return torch.where(mask[..., None], rows, 0)


def nan_unless_finite(rows: Tensor) -> Tensor:
    """``(..., 1)``: zero for finite rows and NaN for the others, to add where choosing among values would hide NaN."""
    total = rows.detach().sum(-1, keepdim=True)
    # Inductor would fold a product with zero away.
    return torch.where(total.isfinite(), torch.zeros_like(total), torch.nan)
