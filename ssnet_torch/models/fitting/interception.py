"""Stop a forward pass at a chosen module, to get the input that would reach it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.models.model import ImageModel
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.containers import Branches
from ssnet_torch.nn.features.dense_sift import DenseSIFT
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.runtime.devices import to_device_of


class Reached(Exception):
    """Ends a forward pass, and holds the input of each module at which it was stopped."""

    def __init__(self, inputs: dict[nn.Module, tuple[Any, ...]]) -> None:
        self.inputs = inputs


def split_batch(module: nn.Module, batch: Any) -> tuple[Any, Tensor | None]:
    """Tell ``(inputs, labels)`` from inputs alone, which may be a list of images."""
    if isinstance(batch, list | tuple):
        if len(batch) == 2 and getattr(batch[1], "ndim", 1) <= 2 and not isinstance(batch[1], LocalFeatures):
            if any(isinstance(label, str) for label in batch[1]):
                raise ValueError("Labels must be class indices, not names.")
            return batch[0], torch.as_tensor(batch[1])
        # A DataLoader wraps each batch of a TensorDataset in a list, which looks like a list of one image.
        takes_images = any(isinstance(part, ImageModel | Backbone | DenseSIFT) for part in module.modules())
        if len(batch) == 1 and isinstance(batch[0], Tensor) and not (takes_images and batch[0].ndim == 3):
            return batch[0], None
    return batch, None


@contextlib.contextmanager
def stopping_at(root: nn.Module, modules: Sequence[nn.Module]) -> Iterator[None]:
    """Within this block, a forward pass of ``root`` stops at the first of the modules that it meets.

    No branch of a ``Branches`` depends on another, so each of them goes on to a first module of its own.
    """

    def stop(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        raise Reached({module: inputs})

    def stop_in_each(branches: Any, arguments: tuple[Any, ...]) -> None:
        found: dict[nn.Module, tuple[Any, ...]] = {}
        for branch in branches:
            if not set(modules).isdisjoint(branch.modules()):
                found = _inputs_reached(branch, arguments[0]) | found
        if found:
            raise Reached(found)

    with contextlib.ExitStack() as stack:
        for module in modules:
            if isinstance(module, Fittable):
                module.collector = lambda *inputs, stage=module: stop(stage, inputs)  # type: ignore[misc]
                stack.callback(setattr, module, "collector", None)
            else:
                stack.enter_context(module.register_forward_pre_hook(stop))
        for part in root.modules():
            if isinstance(part, Branches):
                stack.enter_context(part.register_forward_pre_hook(stop_in_each))
        yield


def run_until_stopped(module: nn.Module, batch: Any) -> dict[nn.Module, tuple[Any, ...]]:
    """The input of each module at which a batch's forward pass was stopped."""
    return _inputs_reached(module, to_device_of(module, split_batch(module, batch)[0]))


def _inputs_reached(module: nn.Module, inputs: Any) -> dict[nn.Module, tuple[Any, ...]]:
    try:
        module(inputs)
    except Reached as reached:
        return reached.inputs
    return {}
