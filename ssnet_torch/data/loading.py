"""Batches of images, in order and shared out among ranks."""

import os
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ssnet_torch.data.datasets import ImageSet, collate
from ssnet_torch.runtime.ranks import rank_and_size


def default_workers() -> int:
    """Loader workers that keep a GPU fed. On the CPU they would only take cores from the model."""
    return min(8, (os.cpu_count() or 1) // torch.cuda.device_count()) if torch.cuda.is_available() else 0


def image_loader(images: Dataset, batch_size: int, num_workers: int | None = None, **options: Any) -> DataLoader:
    """A loader of a list of B ``(3, H, W)`` images with their ``(B,)`` or ``(B, K)`` labels.

    Args:
        images: An ``ImageSet``, or any Dataset of ``(image, label)``.
        batch_size: B.
        num_workers: Loader processes. By default up to 8 with a GPU, and none without.
        **options: For ``DataLoader``.

    Example:
        >>> images = ImageSet.from_paths([torch.rand(3, 4, 6), torch.rand(3, 5, 5)], ["dog", "cat"])
        >>> [(len(batch), labels) for batch, labels in image_loader(images, batch_size=2, num_workers=0)]
        [(2, tensor([1, 0]))]
    """
    workers = default_workers() if num_workers is None else num_workers
    options.setdefault("collate_fn", collate)
    pinned = torch.cuda.is_available()
    # Lightning rebuilds a loader to predict, and fails if batch_size was given by position.
    return DataLoader(images, batch_size=batch_size, num_workers=workers, pin_memory=pinned, **options)


def own_share(images: ImageSet) -> ImageSet:
    """This rank's images, when the ranks take them in turn. None is repeated to even out the shares."""
    rank, size = rank_and_size()
    return images.subset(range(rank, len(images), size))
