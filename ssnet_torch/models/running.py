"""Run a module over batches without training it."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from tqdm.auto import tqdm

from ssnet_torch.models.ranks import rank_and_size

_HEADING = contextvars.ContextVar("heading", default="")


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients, after which every submodule is back in the mode that it had."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw the CPU's random numbers from a seed, and afterwards go on with the caller's."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def show_progress(items: Iterable[Any] | None, title: str, wanted: bool, **counts: Any) -> tqdm:
    """A progress bar on the first rank, which appears only in a terminal or notebook, and if the work takes a while."""
    hidden = None if wanted and rank_and_size()[0] == 0 else True
    return tqdm(items, _HEADING.get() + title, leave=False, delay=0.5, mininterval=0.5, disable=hidden, **counts)


@contextlib.contextmanager
def progress_heading(heading: str) -> Iterator[None]:
    """Start the title of each bar with the larger work that it is part of, which so needs no bar of its own."""
    token = _HEADING.set(f"{heading}: ")
    try:
        yield
    finally:
        _HEADING.reset(token)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside ``torch.compile``'s wrapper, if it is in one."""
    return getattr(module, "_orig_mod", module)


def to_device_of(module: nn.Module, inputs: Any) -> Any:
    """Move a tensor, or a list or dataclass of them, to the module's device."""
    device = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), None)
    # Only CUDA keeps the source alive until an unfinished copy is done.
    to_cuda = device is not None and device.type == "cuda"
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=to_cuda), inputs)
