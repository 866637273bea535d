"""Keep more descriptors than memory holds."""

from collections.abc import Iterator
from typing import IO

import numpy as np
import torch
from torch import Tensor


class Spool:
    """``(n, F)`` rows in an open file. Those after the first ``exact`` are rounded to bfloat16, which halves it."""

    def __init__(self, file: IO[bytes], width: int, exact: int) -> None:
        self.file, self.exact = file, exact
        self.shape, self.dtype = (0, width), torch.float32

    def __len__(self) -> int:
        return self.shape[0]

    def append(self, rows: Tensor) -> None:
        """Add ``(B, F)`` rows on the CPU, of the same type as the earlier ones."""
        room = max(0, self.exact - len(self))
        for part in rows[:room], rows[room:].bfloat16():
            self.file.write(part.flatten().contiguous().view(torch.uint8).numpy().data)
        self.shape, self.dtype = (len(self) + len(rows), self.shape[1]), rows.dtype

    def finish(self) -> "Tensor | Spool":
        """The rows as one mapped tensor if none was rounded, and else the spool itself."""
        self.file.flush()
        return self._map(0, len(self), self.dtype) if len(self) <= self.exact else self

    def split(self, step: int) -> Iterator[Tensor]:
        """Blocks of at most ``step`` rows. Each has its own mapping, so its pages leave memory when it is dropped."""
        offset, exact = 0, min(self.exact, len(self))
        for count, dtype in (exact, self.dtype), (len(self) - exact, torch.bfloat16):
            for start in range(0, count, step):
                block = self._map(offset, min(step, count - start), dtype)
                offset += block.nbytes
                yield block

    def __getitem__(self, rows: Tensor) -> Tensor:
        """A copy of some rows."""
        taken, start = torch.empty(len(rows), self.shape[1], dtype=self.dtype), 0
        for block in self.split(len(self)):
            inside = (start <= rows) & (rows < start + len(block))
            taken[inside] = block[rows[inside] - start].to(self.dtype)
            start += len(block)
        return taken

    def _map(self, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        shape = (count, self.shape[1] * dtype.itemsize)
        return torch.from_numpy(np.memmap(self.file, np.uint8, "c", offset, shape)).view(dtype)
