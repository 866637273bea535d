"""The one loop that runs a model over images, for Python, the estimators, indexes and commands."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ssnet_torch.data.cache import cached_features
from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.images import UnreadableImage
from ssnet_torch.data.loading import image_loader
from ssnet_torch.models.inputs import expected_input, prepare
from ssnet_torch.models.model import ImageModel, Model
from ssnet_torch.runtime.devices import default_batch_size, device_of, to_device_of
from ssnet_torch.runtime.modes import evaluating
from ssnet_torch.runtime.progress import show_progress
from ssnet_torch.runtime.ranks import gather_steps, rank_and_size


@dataclasses.dataclass
class Outputs:
    """The ``(n, ...)`` results for n readable images, and the message for each one that could not be read."""

    paths: list[Path]
    values: Tensor
    failures: list[str]


def outputs_for(
    model: nn.Module,
    images: ImageSet,
    function: Callable[[Any], Tensor] | None = None,
    *,
    batch_size: int | None = None,
    cache: str | bool = False,
    progress: bool = True,
) -> Tensor:
    """A model's ``(n, K)`` logits or ``(n, F)`` descriptors for a set of images, on the CPU.

    Args:
        model: It runs where its weights are, in eval mode. Unless it is a recipe's, the images are resized and
            normalised for it by its ``pretrained_cfg``.
        images: The n images. Their labels are not used.
        function: What to call on the model's input, such as ``model.describe``. By default the model itself.
        batch_size: Images in one pass. By default, as many as suit the device.
        cache: Where to keep a recipe's backbone maps: a folder, True for the usual one, or False for nowhere.

    Example:
        >>> from ssnet_torch import create_model
        >>> model = create_model("gap", "resnet18", num_classes=5, pretrained=False, scales=[32])
        >>> images = ImageSet.from_paths(torch.rand(3, 3, 40, 60))
        >>> outputs_for(model, images).shape, outputs_for(model, images, model.describe).shape
        (torch.Size([3, 5]), torch.Size([3, 512]))
    """
    if not isinstance(images, ImageSet) or not len(images):
        raise ValueError("Expected an ImageSet with at least one image: make one with ImageSet.from_paths.")
    images, values = read_for(model, images), []
    loader = image_loader(_Attempts(images), batch_size or _batch_size(model, images), collate_fn=list)
    # Not inference mode: what a network caches in it cannot take part in training afterwards.
    with cached_features(model, cache):
        for outputs in _run(model, loader, function or model, torch.no_grad, progress):
            if outputs.failures:
                raise UnreadableImage(outputs.failures[0])
            values.append(outputs.values)
    return torch.cat(values)


def run_files(
    model: nn.Module,
    paths: Sequence[Path],
    function: Callable[[Any], Tensor],
    *,
    batch_size: int | None = None,
    num_workers: int | None = None,
    progress: bool = True,
) -> Iterator[Outputs]:
    """Yield the results batch by batch, in the order of ``paths``. In a distributed run, every rank gets them all.

    Args:
        model: It runs where its weights are, in inference mode.
        paths: Image files; the same on every rank. Unreadable ones are named in the results.
        function: What to call on the model's input, such as the model itself or ``model.describe``.
    """
    rank, size = rank_and_size()
    images = read_for(model, ImageSet.from_paths(paths))
    batch_size = batch_size or _batch_size(model, images)
    # Ranks take whole batches in turn, so that each step's results follow on from each other.
    own = images.subset(index for index in range(len(images)) if index // batch_size % size == rank)
    loader = image_loader(_Attempts(own), batch_size, num_workers, collate_fn=list)
    for step in gather_steps(_run(model, loader, function, torch.inference_mode, progress)):
        yield from step


def logits_and_novelty(model: Model, inputs: Any) -> Tensor:
    """A classifier's ``(B, K)`` logits from one pass, with a further column if it measures novelty."""
    descriptors = model.describe(inputs)
    logits = model.head(descriptors).float()
    if model.novelty is None:
        return logits
    return torch.cat([logits, model.novelty(descriptors, logits)[:, None].float()], dim=1)


def read_for(model: nn.Module, images: ImageSet) -> ImageSet:
    """The same set, read no larger than a model needs and on its intensity scale. The model may be wrapped."""
    inner = next((m for m in model.modules() if isinstance(m, ImageModel) or hasattr(m, "pretrained_cfg")), model)
    if isinstance(inner, ImageModel):
        side = inner.needed_side
    else:
        config = expected_input(inner)
        side = max(config["input_size"][-2:])
    images = dataclasses.replace(images, needed_side=side)
    # Another library's model records no scale, so the set keeps its own.
    if hasattr(inner, "intensity_range") and not images.scale_given:
        images.intensity_range = inner.intensity_range  # type: ignore[assignment]
    return images


@dataclasses.dataclass
class Batches:
    """A loader's ``(images, labels)``, with the images on a model's device. It can be read any number of times."""

    model: nn.Module
    loader: DataLoader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[tuple[list[Tensor], Tensor]]:
        return ((to_device_of(self.model, images), labels) for images, labels in self.loader)


def batches_for(
    model: nn.Module, images: ImageSet, batch_size: int | None = None, num_workers: int | None = None
) -> Batches:
    """Batches of a set in order, read as the model needs them while it works on the batch before."""
    images = read_for(model, images)
    return Batches(model, image_loader(images, batch_size or _batch_size(model, images), num_workers))


def _batch_size(model: nn.Module, images: ImageSet) -> int:
    return default_batch_size(device_of(model), images.needed_side)


def _run(
    model: nn.Module, loader: DataLoader, function: Callable[[Any], Tensor], mode: Callable[[], Any], progress: bool
) -> Iterator[Outputs]:
    previous = None
    for batch in show_progress(loader, "Reading images", progress):
        paths = [path for path, image in batch if isinstance(image, Tensor)]
        inputs = to_device_of(model, [image for _, image in batch if isinstance(image, Tensor)])
        # Fetching results waits for a GPU, so it comes after the host's work on the next batch.
        if previous:
            yield _fetched(previous)
        with evaluating(model), mode():
            values = function(prepare(model, inputs)) if inputs else torch.empty(0)
        previous = Outputs(paths, values, [cause for _, cause in batch if isinstance(cause, str)])
    if previous:
        yield _fetched(previous)


def _fetched(outputs: Outputs) -> Outputs:
    # A copy made outside inference mode is an ordinary tensor.
    return dataclasses.replace(outputs, values=outputs.values.to("cpu", copy=True))


class _Attempts(Dataset):
    """Each image's name with its pixels, or with the reason why it cannot be read."""

    def __init__(self, images: ImageSet) -> None:
        self.images, self.thread_safe = images, images.thread_safe

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Path, Tensor | str]:
        path = Path(self.images.names[index])
        try:
            return path, self.images[index][0]
        except UnreadableImage as error:
            return path, str(error)
