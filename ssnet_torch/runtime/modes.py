"""Eval mode, seeds and compiled wrappers, for the length of a block."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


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


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside ``torch.compile``'s wrapper, if it is in one."""
    return getattr(module, "_orig_mod", module)
