"""Principal component analysis."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.products import matmul

_LEAST_SPREAD = 0.3


def channel_spread(rows: Tensor) -> Tensor:
    """The ``(C,)`` standard deviations of ``(n, C)`` rows, raised to 0.3 of their median so that noise stays small.

    Example:
        >>> channel_spread(torch.tensor([[0.0, 0.0, 0.0], [0.0, 2.0, 100.0]]))
        tensor([ 0.3000,  1.0000, 50.0000])
    """
    spread = rows.std(0, correction=0)
    # Channels that are constant, but for rounding, say nothing of what is typical.
    varying = spread[spread > 1e-5 * rows.abs().amax(0)]
    return spread.clamp(min=_LEAST_SPREAD * varying.median()) if len(varying) else torch.ones_like(spread)


def principal_components(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The leading eigenvectors of the second moment of ``(n, C)`` rows, through the smaller of the two Gram matrices.

    Centre the rows first for the components of their covariance.

    Returns:
        ``(count, C)`` unit components, each with its largest entry positive, and their ``(count,)`` eigenvalues,
        largest first. With fewer rows than channels, the components past the rank are zero.

    Example:
        >>> principal_components(torch.tensor([[2.0, 0.0], [0.0, 4.0]]), 1)[1]
        tensor([8.])
    """
    n, width = rows.shape
    tall = rows if n >= width else rows.T
    gram = rows.new_zeros(tall.shape[1], tall.shape[1], dtype=torch.float64)
    for block in tall.split(4096):
        block = block.double()
        gram += block.T @ block
    values, vectors = torch.linalg.eigh(gram / n)
    values, components = values.flip(0)[:count].clamp(min=0), vectors.flip(1)[:, :count].T.to(rows.dtype)
    if n < width:
        components = F.normalize(matmul(components, rows), dim=1) * (values > 1e-10 * values[0])[:, None]
    components = components * components.gather(1, components.abs().argmax(1, keepdim=True)).sign()
    missing = count - len(values)
    return F.pad(components, (0, 0, 0, missing)), F.pad(values, (0, missing)).to(rows.dtype)
