"""Seeded, even samples: of positions, and of the rows of a stream of images in bounded memory."""

import numpy as np
import torch
from torch import Tensor

from ssnet_torch.functional.core.precision import widen
from ssnet_torch.runtime.ranks import gather, rank_and_size


def sample_positions(count: int, size: int, seed: int = 0) -> Tensor:
    """At most ``size`` of ``range(count)``, in rising order."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))[:size].sort().values


class RowSample:
    """Give each row a random key, and keep the ``size`` rows with the smallest.

    Keys depend only on the seed and the image's place in the stream, so the sample does not depend on the batch size.
    Nor does it on the number of ranks, when they take the images in turn.
    """

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        self.place, self.stride = rank_and_size()
        self.parts: list[tuple[Tensor, Tensor]] = []
        self.held, self.threshold = 0, 1.0

    def add(self, x: Tensor, mask: Tensor | None) -> None:
        """Offer ``(B, N, C)`` rows, of which the ``(B, N)`` mask says which count, or ``(B, C)``."""
        rows = x.reshape(len(x), -1, x.shape[-1])
        valid = np.ones(rows.shape[:2], bool) if mask is None else mask.reshape(rows.shape[:2]).cpu().numpy()
        keys = np.full(valid.shape, np.inf)
        for image, counted in enumerate(valid):
            keys[image, counted] = np.random.default_rng([self.seed, self.place]).random(counted.sum())
            self.place += self.stride
        images, places = (torch.from_numpy(index) for index in np.nonzero(keys < self.threshold))
        self.parts.append((torch.from_numpy(keys)[images, places], widen(rows[images, places]).cpu()))
        self.held += len(images)
        if self.held > 1.5 * self.size:
            self.parts = [self._smallest(self.parts)]
            self.held, self.threshold = self.size, float(self.parts[0][0][-1])

    def rows(self) -> Tensor:
        """The ``(n, C)`` sample of all ranks' rows together, in the order of their keys."""
        own = [self._smallest(self.parts)] if self.parts else []
        return self._smallest([part for parts in gather(own) for part in parts])[1]

    def _smallest(self, parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        keys, rows = (torch.cat(column) for column in zip(*parts, strict=True))
        order = keys.argsort()[: self.size]
        return keys[order], rows[order]
