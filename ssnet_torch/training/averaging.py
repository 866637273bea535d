"""Lightning's callbacks that average weights, on a model that takes its final shape only after their setup."""

import functools
from collections.abc import Callable

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import get_swa_avg_fn


def averagers(trainer: Trainer) -> list[Callback]:
    """The trainer's callbacks that keep an averaged copy of the module."""
    return [c for c in trainer.callbacks if isinstance(c, StochasticWeightAveraging | WeightAveraging)]  # type: ignore[attr-defined]


def restart_averages(trainer: Trainer) -> None:
    """Have each of them copy the module again, now that its model is built and solved."""
    for callback in averagers(trainer):
        callback.setup(trainer, trainer.lightning_module, "fit")
        if isinstance(callback, WeightAveraging) and (average := callback._average_model) is not None:
            # It also averages buffers of flags and indices, and rounding down would change those.
            if average.multi_avg_fn is None:
                average.avg_fn = functools.partial(_average_floats, average.avg_fn or get_swa_avg_fn())
            else:
                average.multi_avg_fn = functools.partial(_average_float_lists, average.multi_avg_fn)


def _average_floats(function: Callable, average: Tensor, current: Tensor, count: Tensor) -> Tensor:
    return function(average, current, count) if current.is_floating_point() else current


def _average_float_lists(function: Callable, averages: list[Tensor], currents: list[Tensor], count: Tensor) -> None:
    if currents[0].is_floating_point():
        function(averages, currents, count)
    else:
        torch._foreach_copy_(averages, currents)
