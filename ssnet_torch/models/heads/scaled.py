"""Products with a matrix of descriptors that need not fit on the device, nor in memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ssnet_torch.models.heads.spool import Spool

BLOCK_VALUES = 2**24
_PANEL = 512


def row_blocks(count: int, width: int) -> tuple[Tensor, ...]:
    """The row numbers of a ``(count, width)`` matrix, in blocks of bounded size."""
    return torch.arange(count).split(max(1, BLOCK_VALUES // width))


def add_gram(total: Tensor, x: Tensor) -> Tensor:
    """Add ``x @ x.T`` to ``total``. Only the lower triangle is complete, which saves half of the work."""
    for start in range(0, len(x), _PANEL):
        stop = start + _PANEL
        total[start:stop, :stop] += x[start:stop] @ x[:stop].T
    return total


def mirror(lower: Tensor) -> Tensor:
    """Make a matrix symmetric in place, from its lower triangle."""
    return lower.tril_().add_(lower.tril(-1).mT)


class Scaled:
    """``(x - centre) * scale`` without the columns whose scale is zero, formed in blocks on the device of ``centre``.

    Args:
        x: ``(n, F)`` descriptors.
        centre: ``(F,)``.
        scale: ``(F,)``.
    """

    def __init__(self, x: Tensor | Spool, centre: Tensor, scale: Tensor) -> None:
        self.x, self.centre, self.scale = x, centre, scale.to(centre)
        self.kept = self.scale.nonzero()[:, 0]
        self.shape = (len(x), len(self.kept))

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.x[rows].to(self.centre).sub_(self.centre).mul_(self.scale).index_select(1, self.kept)

    def gram(self) -> Tensor:
        """The ``(n, n)`` float64 products of the rows."""
        total = self.centre.new_zeros(len(self.x), len(self.x), dtype=torch.float64)
        for block in self._column_blocks():
            add_gram(total, block)
        return mirror(total)

    def combine(self, weights: Tensor) -> Tensor:
        """Sums of the rows under ``(K, n)`` weights."""
        weights = weights.to(self.centre)
        return torch.cat([weights @ block for block in self._column_blocks()], dim=1)

    def unscale(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """A linear layer on these rows, as the same layer on the descriptors."""
        full = self.centre.new_zeros(len(weight), len(self.centre))
        full[:, self.kept] = weight.to(full)
        return full.mul_(self.scale), bias.to(full) - full @ self.centre

    def _column_blocks(self) -> Iterator[Tensor]:
        x = self.x if isinstance(self.x, Tensor) else self.x[torch.arange(len(self.x))]
        for columns in self.kept.split(max(1, BLOCK_VALUES // len(x))):
            block = x.index_select(1, columns.to(x.device)).to(self.centre)
            yield block.sub_(self.centre[columns]).mul_(self.scale[columns])
