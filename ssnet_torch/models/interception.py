"""Stop a forward pass at a chosen module, to get the input that would reach it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.models.model import ImageModel
from ssnet_torch.models.running import to_device_of
from ssnet_torch.nn.backbone import Backbone
from ssnet_torch.nn.dense_sift import DenseSIFT
from ssnet_torch.nn.fittable import Fittable


class Reached(Exception):
    """Ends a forward pass at the module whose input is wanted."""

    def __init__(self, module: nn.Module, *inputs: Any) -> None:
        self.module, self.inputs = module, inputs


def split_batch(module: nn.Module, batch: Any) -> tuple[Any, Tensor | None]:
    """Tell ``(inputs, labels)`` from inputs alone, which may be a list of images."""
    if isinstance(batch, list | tuple):
        if len(batch) == 2 and (not isinstance(batch[1], Tensor) or batch[1].ndim <= 2):
            if any(isinstance(label, str) for label in batch[1]):
                raise ValueError("Labels must be class indices, not names.")
            return batch[0], torch.as_tensor(batch[1])
        # A DataLoader wraps each batch of a TensorDataset in a list, which looks like a list of one image.
        takes_images = any(isinstance(part, ImageModel | Backbone | DenseSIFT) for part in module.modules())
        if len(batch) == 1 and isinstance(batch[0], Tensor) and not (takes_images and batch[0].ndim == 3):
            return batch[0], None
    return batch, None


@contextlib.contextmanager
def stopping_at(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Within this block, a forward pass raises ``Reached`` at the first of the modules that it meets."""

    def stop(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        raise Reached(module, *inputs)

    with contextlib.ExitStack() as stack:
        for module in modules:
            if isinstance(module, Fittable):
                module.collector = lambda *inputs, stage=module: stop(stage, inputs)  # type: ignore[misc]
                stack.callback(setattr, module, "collector", None)
            else:
                stack.enter_context(module.register_forward_pre_hook(stop))
        yield


def run_until_stopped(module: nn.Module, batch: Any) -> Reached | None:
    """Where a batch's forward pass was stopped, if it was."""
    try:
        module(to_device_of(module, split_batch(module, batch)[0]))
    except Reached as reached:
        return reached.with_traceback(None)
    return None
