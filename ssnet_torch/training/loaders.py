"""The training batches of a loader that the user gave to ``Trainer.fit``."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from pytorch_lightning import Trainer

from ssnet_torch.runtime.ranks import gather


def training_batches(trainer: Trainer) -> Iterable[Any]:
    """This rank's batches, to read several times. A stream may be endless, so it is cut where training would stop."""
    trainer.fit_loop.setup_data()
    batches, limit = trainer.train_dataloader, trainer.num_training_batches
    # Lightning has begun a pass, and with persistent workers ours would use it up. This makes it begin another.
    trainer.fit_loop._combined_loader = None
    if batches is None:
        raise ValueError("There are no training batches to fit to: limit_train_batches must not be 0.")
    if not _is_stream(batches):
        return batches
    if trainer.max_steps > 0:
        limit = min(limit, trainer.max_steps * trainer.accumulate_grad_batches)
    return batches if limit == math.inf else _FirstBatches(batches, int(limit))


def training_steps(trainer: Trainer) -> int:
    """The optimiser steps of the whole run. A stream of unknown length is read once to count them."""
    steps = trainer.estimated_stepping_batches
    if steps == math.inf:
        raise ValueError("Fine-tuning needs to know its length: set max_epochs or max_steps.")
    if steps >= 0:
        return int(steps)
    batches = max(gather(sum(1 for _ in training_batches(trainer))))
    return math.ceil(batches / trainer.accumulate_grad_batches) * (trainer.max_epochs or 1)


def _is_stream(loader: Any) -> bool:
    """A DataLoader has ``__len__`` even when its dataset has none."""
    return not (isinstance(loader, Sized) and isinstance(getattr(loader, "dataset", loader), Sized))


@dataclasses.dataclass
class _FirstBatches:
    batches: Iterable[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.batches, self.count)
