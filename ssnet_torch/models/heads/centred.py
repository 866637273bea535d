"""Products with a matrix of descriptors that need not fit on the device, nor in memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ssnet_torch.kernels.product import product
from ssnet_torch.models.heads.spool import Spool

_BLOCK_VALUES = 2**24
_PANEL = 512


class Centred:
    """``(n, F)`` descriptors less their mean, brought to the device of ``like`` a block at a time."""

    def __init__(self, x: Tensor | Spool, like: Tensor) -> None:
        self.x, self.shape = x, x.shape
        self.mean, self._buffer = like.new_zeros(x.shape[1]), like.new_empty(max(_BLOCK_VALUES, *x.shape))
        self.mean = sum(block.sum(0) for _, block in self.blocks()) / len(x)  # type: ignore[assignment]

    def blocks(self, columns: bool = False) -> Iterator[tuple[slice, Tensor]]:
        """Each block of rows, or of a tensor's columns, and where it lies. It is overwritten by the next."""
        step, start = len(self._buffer) // self.shape[not columns], 0
        for stored in self.x.split(step, 1) if columns else self.x.split(step):  # type: ignore[call-arg]
            span = slice(start, start := start + stored.shape[columns])
            block = self._buffer[: stored.numel()].view(stored.shape).copy_(stored.to(self.mean.device))
            yield span, block.sub_(self.mean[span] if columns else self.mean)

    def take(self, rows: Tensor) -> Tensor:
        """Some of the rows, in rising order, on the CPU."""
        taken = torch.empty(len(rows), self.shape[1], dtype=self.mean.dtype)
        for span, block in self.blocks():
            inside = (span.start <= rows) & (rows < span.stop)
            taken[inside] = block[rows[inside] - span.start].cpu()
        return taken

    def combine(self, weights: Tensor) -> Tensor:
        """``(K, F)`` sums of the rows under ``(K, n)`` weights, added up in the weights' precision."""
        total = weights.new_zeros(len(weights), self.shape[1])
        for span, block in self.blocks():
            total = product(weights[:, span], block.to(weights), total)
        return total

    def lower_gram(self, dual: bool) -> Tensor:
        """The float64 products of the rows, or else of the columns. Only the lower triangle is complete."""
        size = self.shape[not dual]
        gram = self.mean.new_zeros(size, size, dtype=torch.float64)
        for _, block in self.blocks(columns=dual):
            block = block if dual else block.T
            for start in range(0, size, _PANEL):
                stop = start + _PANEL
                gram[start:stop, :stop] += product(block[start:stop], block[:stop].T)
        return gram
