"""Batches of images, in order and shared out among ranks."""

from typing import Any

from torch.utils.data import DataLoader, Dataset

from ssnet_torch.data.datasets import ImageSet, collate
from ssnet_torch.data.threads import read_ahead
from ssnet_torch.runtime.ranks import rank_and_size


def image_loader(
    images: Dataset, batch_size: int | None = None, num_workers: int | None = None, **options: Any
) -> DataLoader:
    """A loader of a list of B ``(3, H, W)`` images with their ``(B,)`` or ``(B, K)`` labels.

    An ``ImageSet`` of files is read by threads that run ahead of the model. So is any other Dataset whose attribute
    ``thread_safe`` is true.

    Args:
        images: An ``ImageSet``, or any Dataset of ``(image, label)``.
        batch_size: B; 16 by default.
        num_workers: Processes to read with instead of threads. By default there are none.
        **options: For ``DataLoader``.

    Example:
        >>> import torch
        >>> images = ImageSet.from_paths([torch.rand(3, 4, 6), torch.rand(3, 5, 5)], ["dog", "cat"])
        >>> [(len(batch), labels) for batch, labels in image_loader(images, batch_size=2)]
        [(2, tensor([1, 0]))]
    """
    options.setdefault("collate_fn", collate)
    # Lightning rebuilds a loader to predict, and fails if batch_size was given by position.
    return ThreadedLoader(images, batch_size=batch_size or 16, num_workers=num_workers or 0, **options)


class ThreadedLoader(DataLoader):
    """A ``DataLoader`` that, having no worker processes, reads a thread-safe dataset ahead on threads."""

    def __iter__(self) -> Any:
        plain = self.batch_sampler is not None and not self.num_workers and not self.pin_memory
        if plain and getattr(self.dataset, "thread_safe", False):
            return map(self.collate_fn, read_ahead(self.dataset.__getitem__, self.batch_sampler))  # type: ignore[arg-type]
        return super().__iter__()


def own_share(images: ImageSet) -> ImageSet:
    """This rank's images, when the ranks take them in turn. None is repeated to even out the shares."""
    rank, size = rank_and_size()
    return images.subset(range(rank, len(images), size))
