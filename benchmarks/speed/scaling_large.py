"""Scaling at the size of Food-101. It takes minutes, and 8.2 GB in ``$TMPDIR``."""

from collections.abc import Iterator

import torch

from benchmarks.speed.scaling import head_alone
from benchmarks.timing import Lazy


def cases(device: torch.device) -> Iterator[Lazy]:
    yield head_alone(device, 100_000)
