"""Training batches whose order and random changes depend only on the seed and the epoch."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler
from torchvision.transforms import v2

from ssnet_torch.data.datasets import ImageSet, collate
from ssnet_torch.data.images import as_image
from ssnet_torch.functional.features.images import resize
from ssnet_torch.runtime.modes import seeded


class SeededSampler(DistributedSampler):
    """Gives each index with a seed for its augmentation, so that neither workers nor resuming change it.

    Attributes:
        done: For an epoch that a resumed run had begun, how many of this rank's images it had trained on.
    """

    done: dict[int, int]

    def __iter__(self) -> Iterator[Any]:
        size = len(self.dataset)  # type: ignore[arg-type]
        order = itertools.islice(super().__iter__(), self.done.get(self.epoch, 0), None)
        return ((index, hash((self.seed, self.epoch * size + index))) for index in order)


class WithSeeds(Dataset):
    """Images that carry a :class:`SeededSampler`'s seeds on to :class:`Augmentation`."""

    def __init__(self, images: ImageSet) -> None:
        self.images, self.thread_safe = images, images.thread_safe

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, Tensor, int]:
        index, seed = key
        if self.thread_safe:
            return *self.images[index], seed
        with seeded(~seed):  # The user's Dataset may draw random numbers of its own.
            return *self.images[index], seed


@dataclasses.dataclass
class Augmentation:
    """A ``collate_fn`` that transforms each image, and then applies one of the ``mixers`` to the batch."""

    transform: Callable[[Tensor], Any] | None
    mixers: list[v2.Transform]

    def __call__(self, batch: list[tuple[Tensor, Tensor, int]]) -> tuple[list[Tensor], Tensor]:
        images, labels = collate([(self._transformed(image, seed), label) for image, label, seed in batch])
        if not self.mixers:
            return images, labels
        height, width = torch.tensor([image.shape[1:] for image in images]).median(0).values.tolist()
        with seeded(batch[0][2] + 1):
            mixed, labels = v2.RandomChoice(self.mixers)(resize(images, (height, width)).clamp(0, 1), labels)
        return list(v2.functional.to_dtype(mixed, torch.uint8, scale=True)), labels

    def _transformed(self, image: Tensor, seed: int) -> Tensor:
        if self.transform is None:
            return image
        with seeded(seed):
            return as_image(self.transform(image)).contiguous()


def crop_and_mirror(image: Tensor, min_crop: float) -> Tensor:
    """A random part of an image, of about its shape and at least ``min_crop`` of its area, mirrored half the time."""
    shape = image.shape[2] / image.shape[1]
    box = v2.RandomResizedCrop.get_params(image, [min_crop, 1.0], [shape * 3 / 4, shape * 4 / 3])
    return v2.RandomHorizontalFlip()(v2.functional.crop(image, *box))


def is_random(images: ImageSet) -> bool:
    """Whether reading an image again can give another picture, as from a Dataset that augments."""
    if images.thread_safe:
        return False
    for index in range(min(len(images), 4)):
        with seeded(index):
            first = images[index][0]
            if not all(torch.equal(first, images[index][0]) for _ in range(8)):
                return True
    return False
