"""Read batches several times, but run the frozen front of a model on each only once, as far as memory allows."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


@dataclasses.dataclass
class _Entry:
    batch: Any
    outputs: list[Any] = dataclasses.field(default_factory=list)
    calls: int = 0


class Replay:
    """Batches that are kept, with what ``front`` made of them, until they fill ``room`` bytes.

    Args:
        batches: They are read again where there was no room.
        front: A module whose outputs do not change between the passes.
        room: The bytes to keep. The first batch is kept in any case.
        resume: Gives the batches from a number on. Without it they may come in another order each time, so that either
            all are kept or none.
    """

    def __init__(
        self, batches: Any, front: nn.Module | None, room: float, resume: Callable[[int], Iterable[Any]] | None = None
    ) -> None:
        self.batches, self.front, self.room, self.resume = batches, front, room, resume
        self._unread: Iterator[Any] | None = iter(batches)
        self._kept: list[_Entry] = []
        self._current: _Entry | None = None
        self._overflowed = False

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        for entry in self._kept:
            self._current, entry.calls = entry, 0
            yield entry.batch
        self._current = None
        if self._unread is None:
            if self._overflowed:
                yield from self.resume(len(self._kept)) if self.resume else self.batches
            return
        for batch in self._unread:
            self._overflowed = self.room < 0
            self._current = None if self._overflowed else _Entry(batch)
            if self._current:
                self._kept.append(self._current)
                self.room -= _bytes(batch)
            yield batch
        self._unread = self._current = None
        if self._overflowed and not self.resume:
            self._kept = []

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Within this block, ``front`` gives what it gave before for the batch in hand."""
        if self.front is None:
            yield
            return
        own, forward = vars(self.front).get("forward"), self.front.forward

        def remembered(*args: Any, **kwargs: Any) -> Any:
            if (entry := self._current) is None:
                return forward(*args, **kwargs)
            if entry.calls == len(entry.outputs):
                entry.outputs.append(forward(*args, **kwargs))
                self.room -= _bytes(entry.outputs[-1])
            entry.calls += 1
            return entry.outputs[entry.calls - 1]

        self.front.forward = remembered
        try:
            yield
        finally:
            del self.front.forward
            if own is not None:
                self.front.forward = own


def _bytes(value: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
