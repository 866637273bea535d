"""A small data set that needs no download: crops of the photos that scikit-image ships."""

import torch
from skimage import data

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.images import as_image

PHOTOS = ("astronaut", "brick", "cat", "coffee", "grass", "gravel", "immunohistochemistry", "rocket")


def sample_photo(name: str) -> torch.Tensor:
    """One of ``PHOTOS``, as ``(3, H, W)`` uint8."""
    return as_image(getattr(data, name)())


def sample_crops(per_class: int = 8, side: int = 96, seed: int = 0) -> dict[str, ImageSet]:
    """A class for each photo, with "train" crops from its left half and "test" crops from its right, so none overlap.

    Example:
        >>> sample_crops(per_class=2)["train"]
        ImageSet(16 images, 8 classes)
    """
    generator = torch.Generator().manual_seed(seed)
    crops: dict[str, list[torch.Tensor]] = {"train": [], "test": []}
    for name in PHOTOS:
        for split, half in zip(crops, sample_photo(name).chunk(2, dim=2), strict=True):
            for _ in range(per_class):
                top, left = (int(torch.randint(size - side + 1, (), generator=generator)) for size in half.shape[1:])
                crops[split].append(half[:, top : top + side, left : left + side])
    labels = [name for name in PHOTOS for _ in range(per_class)]
    return {split: ImageSet.from_paths(images, labels) for split, images in crops.items()}
