"""Exchange values between the processes of a distributed run. With a single process, each is a plain call."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

T = TypeVar("T")


def rank_and_size() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank. Tensors in it should be on the CPU."""
    values = [value] * rank_and_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Every rank's result, on every rank. If the work fails on one, all raise its error, so none is left waiting."""
    outcomes = gather(_attempt(work))
    for _, error in outcomes:
        if error is not None:
            raise error
    return [result for result, _ in outcomes]


def gather_steps(items: Iterable[T]) -> Iterator[list[T]]:
    """Each rank's next item, step by step, until all have run out. Ranks may have any number of items."""
    own = iter(items)
    while step := [value for value in on_every_rank(lambda: next(own, None)) if value is not None]:
        yield step


def on_first_rank(work: Callable[[], T]) -> T:
    """Do the work on rank 0 alone. Every rank gets its result or its error, so none is left waiting."""
    rank, size = rank_and_size()
    if size == 1:
        return work()
    outcome: list[Any] = _attempt(work) if rank == 0 else [None, None]
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def _attempt(work: Callable[[], Any]) -> list[Any]:
    """The result and the error, one of which is None."""
    try:
        return [work(), None]
    except Exception as error:
        return [None, error]


def solve_once(part: nn.Module, solve: Callable[[], T]) -> T:
    """Fill a module on the first rank and copy it to the others, since solving on each would differ in rounding."""
    rank, size = rank_and_size()
    if size == 1:
        return solve()
    result, state = on_first_rank(lambda: (solve(), {key: value.cpu() for key, value in part.state_dict().items()}))
    if rank > 0:
        part.load_state_dict(state)
    return result
