"""Find the rows that lie within some query's radius, in one pass that keeps no distances."""

import torch
from torch import Tensor

from ssnet_torch.kernels.nearest import nearest_form


@torch.library.custom_op("ssnet_torch::maybe_within", mutates_args=(), device_types="cpu")
def maybe_within(queries: Tensor, radii: Tensor, rows: Tensor, error: float) -> Tensor:
    """An ``(n,)`` mask of the float32 ``(n, F)`` rows that are within some query's radius, or hold NaN or inf.

    It also lets in those that a relative ``error`` in each sum leaves in doubt.
    """
    from ssnet_torch.kernels.threads import parallel_for
    from ssnet_torch.kernels.within_numba import screen

    center, weight, bias = nearest_form(queries)
    bias = (1 - error) * bias + (1 + error) / 2 * radii.square()
    out = torch.empty(len(rows), dtype=torch.bool)
    parallel_for(screen, len(rows), rows, center, weight, bias, (1 - error) / 2, out)
    return out
