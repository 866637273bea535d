"""Stop a forward pass at a chosen module, to get the input that would reach it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.models.inputs import needs_preparing, prepare
from ssnet_torch.models.model import Model
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.features.dense_sift import DenseSIFT
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.nn.parts import Parallel
from ssnet_torch.runtime.devices import to_device_of
from ssnet_torch.runtime.ranks import on_every_rank

T = TypeVar("T")


class Reached(Exception):
    """Ends a forward pass, and holds the input of each module at which it was stopped."""

    def __init__(self, inputs: dict[nn.Module, tuple[Any, ...]]) -> None:
        self.inputs = inputs


def labels_of(batch: Any) -> Tensor | None:
    """The labels, if a batch is ``(inputs, labels)`` and not inputs alone, which may be a list of two images."""
    if not isinstance(batch, list | tuple) or len(batch) != 2 or isinstance(batch[1], LocalFeatures):
        return None
    if getattr(batch[1], "ndim", 1) > 2 or _is_mask(*batch):
        return None
    if any(isinstance(label, str) for label in batch[1][:1]):
        raise ValueError("Labels must be class indices, not names.")
    return torch.as_tensor(batch[1])


def inputs_of(module: nn.Module, batch: Any) -> tuple[Any, ...]:
    """The arguments that a module takes for a batch, on its device."""
    takes_images = any(isinstance(part, Model | Backbone | DenseSIFT) for part in module.modules())
    inputs = batch
    if labels_of(batch) is not None:
        inputs = batch[0]
    elif isinstance(batch, list | tuple) and len(batch) == 1 and isinstance(batch[0], Tensor):
        # A DataLoader wraps each batch of a TensorDataset in a list, which looks like a list of one image.
        inputs = batch if takes_images and batch[0].ndim == 3 else batch[0]
    inputs = to_device_of(module, inputs)
    if isinstance(inputs, list | tuple) and len(inputs) == 2 and _is_mask(*inputs):
        return tuple(inputs)
    return (prepare(module, inputs) if needs_preparing(module, inputs) else inputs,)


def _is_mask(x: Any, mask: Any) -> bool:
    """Whether the second is a mask of the first, as maps or as tokens."""
    if not (isinstance(x, Tensor) and isinstance(mask, Tensor) and mask.dtype == torch.bool):
        return False
    return mask.shape == (x.shape[:2] if x.ndim == 3 else (len(x), *x.shape[2:])) and x.ndim > 2


def from_first_batch(batches: Iterable[Any], find: Callable[[Any], T]) -> T:
    """What the ranks that have data find in their first batch."""
    found = [*itertools.chain(*on_every_rank(lambda: [find(batch) for batch in itertools.islice(batches, 1)]))]
    if not found:
        raise ValueError("There is nothing to fit to: the batches are empty.")
    return found[0]


@contextlib.contextmanager
def stopping_at(root: nn.Module, modules: Sequence[nn.Module]) -> Iterator[None]:
    """Within this block, a forward pass of ``root`` stops at the first of the modules that it meets.

    No branch of a ``Parallel`` depends on another, so each of them goes on to a first module of its own.
    """

    def stop(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        raise Reached({module: inputs})

    def stop_in_each(branches: Any, arguments: tuple[Any, ...]) -> None:
        found: dict[nn.Module, tuple[Any, ...]] = {}
        for branch in branches.active():
            if not set(modules).isdisjoint(branch.modules()):
                found = _inputs_reached(branch, arguments) | found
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
            if isinstance(part, Parallel):
                stack.enter_context(part.register_forward_pre_hook(stop_in_each))
        yield


def run_until_stopped(module: nn.Module, batch: Any) -> dict[nn.Module, tuple[Any, ...]]:
    """The input of each module at which a batch's forward pass was stopped."""
    return _inputs_reached(module, inputs_of(module, batch))


def _inputs_reached(module: nn.Module, inputs: tuple[Any, ...]) -> dict[nn.Module, tuple[Any, ...]]:
    try:
        module(*inputs)
    except Reached as reached:
        return reached.inputs
    return {}
