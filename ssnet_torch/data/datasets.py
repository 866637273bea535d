"""Images with their labels, wherever they come from."""

import dataclasses
import functools
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ssnet_torch.data.images import is_file, read
from ssnet_torch.data.intensity import DeepImage, Range, as_range, common_range
from ssnet_torch.data.labelling import encode_labels
from ssnet_torch.data.survey import Facts, look_at
from ssnet_torch.data.threads import read_all
from ssnet_torch.data.wrapping import Item, unwrap

# Several reading threads may meet a deep image at once. A lock of the set's own could not be pickled.
_FINDING_SCALE = threading.RLock()


@dataclasses.dataclass(eq=False, repr=False)
class ImageSet(Dataset):
    """A dataset of ``((3, H, W) image, label)`` whose labels are known without reading the images.

    Attributes:
        items: Paths or images.
        names: The paths as text, or each image's index in what the set was made from.
        labels: ``(n,)`` int64 indices into ``classes``, ``(n, K)`` float 0 or 1 when multi-label, or None.
        classes: The K class names.
        needed_side: The size that a model will resize the images to, if known. Much larger files are read smaller.
        scale: Black and white for images of more than 8 bits; "found" to take them from the images, or "usual" for
            those of each one's format.
        scale_given: Whether the user chose that scale, which then outranks a model's.
        facts: What :meth:`survey` found, once it has run.

    Example:
        >>> images = ImageSet.from_paths(["a.jpg", "b.jpg", "c.jpg"], ["dog", "cat", "dog"])
        >>> images.classes, images.labels
        (['cat', 'dog'], tensor([1, 0, 1]))
    """

    items: list[Any]
    names: list[str]
    labels: Tensor | None
    classes: list[str]
    needed_side: int | None = None
    scale: Range | Literal["found", "usual"] = "found"
    facts: list[Facts] | None = None
    scale_given: bool = False

    @classmethod
    def from_paths(cls, paths: Iterable[Any], labels: Any = None, classes: Sequence[str] | None = None) -> "ImageSet":
        """Make a set from paths, or from anything else that :func:`as_image` takes.

        Args:
            paths: The n images, in a list, an array or a table of one column.
            labels: For each image a name, a number or a list of names; or an ``(n, K)`` matrix of 0 and 1.
            classes: The names in order, which numbers then index. By default, the sorted labels.
        """
        items = _listed(paths, labelled=labels is not None)
        names = [str(item if isinstance(item, str | os.PathLike) else i) for i, item in enumerate(items)]
        if labels is None:
            return cls(items, names, None, list(classes or []))
        if len(labels) != len(items):
            raise ValueError(f"Got {len(items)} images but {len(labels)} labels.")
        return cls(items, names, *encode_labels(labels, classes))

    @classmethod
    def from_dataset(cls, dataset: Any, *, image: str | None = None, label: str | None = None) -> "ImageSet":
        """Wrap a torch or Hugging Face dataset. It is read through only if it keeps no list of its labels.

        Args:
            dataset: Its rows are ``(image, label)`` or dicts.
            image, label: The columns of a dict, where their types and names leave a doubt.
        """
        if isinstance(dataset, ImageSet):
            return dataset
        images = cls.from_paths(*unwrap(dataset, image, label))
        return dataclasses.replace(images, names=[str(i) for i in range(len(images))])

    @property
    def multilabel(self) -> bool:
        return self.labels is not None and self.labels.ndim == 2

    @functools.cached_property
    def thread_safe(self) -> bool:
        """Whether several threads may read at once, which is certain only of files."""
        return all(item.thread_safe if isinstance(item, Item) else is_file(item) for item in self.items)

    @property
    def intensity_range(self) -> list[float] | None:
        """The values that are black and white in its images of more than 8 bits; None if it has no such image."""
        with _FINDING_SCALE:
            if self.scale == "found":
                self.scale = common_range(self.extents()) or "usual"
        return None if isinstance(self.scale, str) else list(self.scale)

    @intensity_range.setter
    def intensity_range(self, values: Sequence[float] | None) -> None:
        self.scale = "usual" if values is None else as_range(values)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = read(self._source(index), self._scale_of, self.needed_side)
        return image, torch.tensor(-1) if self.labels is None else self.labels[index].clone()

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        return read_all(self.__getitem__, indices, self.thread_safe)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images, {len(self.classes)} classes)"

    def subset(self, indices: Iterable[int] | Tensor) -> "ImageSet":
        """The images at some positions, in that order, with the same classes."""
        rows = [int(i) for i in indices]
        return dataclasses.replace(
            self,
            items=[self.items[i] for i in rows],
            names=[self.names[i] for i in rows],
            labels=None if self.labels is None else self.labels[rows],
            facts=self.facts and [self.facts[i] for i in rows],
        )

    def membership(self) -> Tensor:
        """``(n, K)`` bool: whether each image belongs to each class."""
        labels = self._labels()
        return labels > 0 if self.multilabel else labels[:, None] == torch.arange(len(self.classes))

    def label_lists(self) -> list[list[int]]:
        """The classes of each image, as positions in ``classes``."""
        if not self.multilabel:
            return self._labels()[:, None].tolist()
        lists: list[list[int]] = [[] for _ in self.items]
        for row, column in self._labels().nonzero().tolist():
            lists[row].append(column)
        return lists

    def class_sizes(self) -> dict[str, int]:
        """The number of images of each class."""
        labels = self._labels().nonzero()[:, 1] if self.multilabel else self._labels()
        return dict(zip(self.classes, labels.bincount(minlength=len(self.classes)).tolist(), strict=True))

    def with_classes(self, classes: Sequence[str], multilabel: bool = False) -> "ImageSet":
        """The same images with their labels matched by name to other classes, and made multi-label if asked."""
        if list(classes) == self.classes and multilabel <= self.multilabel:
            return dataclasses.replace(self, labels=self._labels())
        names = [[self.classes[k] for k in row] for row in self.label_lists()]
        labels, classes = encode_labels(
            names if multilabel or self.multilabel else [name for (name,) in names], classes
        )
        return dataclasses.replace(self, labels=labels, classes=classes)

    def survey(self) -> list[Facts]:
        """Look at each image, once for this set and the subsets that are then made of it."""
        if self.facts is None:
            self.facts = read_all(self._look_at, list(range(len(self))), self.thread_safe)
        return self.facts

    def title(self, index: int) -> str:
        """What to call an image in a message: its path, or else its name."""
        item = self.items[index]
        return str(item) if isinstance(item, str | os.PathLike) else f"image {self.names[index]}"

    def unreadable(self) -> dict[int, str]:
        """The cause for the position of each image that cannot be read."""
        return {i: facts.failure for i, facts in enumerate(self.survey()) if facts.failure}

    def extents(self) -> dict[str, Range]:
        """The lowest and highest value of each image of more than 8 bits, by name."""
        return {self.title(i): facts.extent for i, facts in enumerate(self.survey()) if facts.extent}

    def digests(self) -> Tensor:
        """``(n,)`` int64 hashes of the pictures, the same in every run and under any file name; 0 if unreadable."""
        return torch.tensor([facts.digest for facts in self.survey()], dtype=torch.int64)

    def copies(self) -> Tensor:
        """``(n,)`` int64: for each image, the position of the first that is identical to it, which may be itself."""
        first: dict[int, int] = {}
        found = [first.setdefault(facts.digest, i) if facts.digest else i for i, facts in enumerate(self.survey())]
        return torch.tensor(found, dtype=torch.int64)

    def _labels(self) -> Tensor:
        if self.labels is None:
            raise ValueError("These images have no labels.")
        return self.labels

    def _source(self, index: int) -> Any:
        item = self.items[index]
        return item.fetch() if isinstance(item, Item) else item

    def _look_at(self, index: int) -> Facts:
        try:
            return look_at(self._source(index))
        except OSError as error:
            return Facts(failure=str(error))

    def _scale_of(self, image: DeepImage) -> Range:
        values = self.intensity_range
        scale = None if values is None else as_range(values)
        image.check_visible(scale, may_be_dark=self.scale_given)
        return scale or image.usual_range()


def collate(batch: Sequence[tuple[Tensor, Any]]) -> tuple[list[Tensor], Tensor]:
    """A loader's ``collate_fn`` that gives a list of B ``(3, H, W)`` images, each at its own size, and their labels.

    Example:
        >>> images, labels = collate([(torch.rand(3, 4, 6), 1), (torch.rand(3, 5, 5), 0)])
        >>> images[1].shape, labels
        (torch.Size([3, 5, 5]), tensor([1, 0]))
    """
    return [image for image, _ in batch], torch.stack([torch.as_tensor(label) for _, label in batch])


def _listed(images: Any, labelled: bool) -> list[Any]:
    """The images in a collection. One image is refused, since its rows of pixels would pass for images."""
    if isinstance(images, str | os.PathLike):
        raise ValueError(f"Expected a list of images, got the one path {images}: list a folder with list_images.")
    images = images.to_numpy() if hasattr(images, "to_numpy") else images
    shape = tuple(images.shape) if isinstance(images, Tensor | np.ndarray) else ()
    if len(shape) == 2 and isinstance(images, np.ndarray) and images.dtype.kind in "OU":
        if shape[1] != 1:
            raise ValueError(f"Expected one column of images, got {shape[1]}: select the one that holds them.")
        return list(images[:, 0])
    in_colour = len(shape) == 3 and (shape[2] <= 4 or (shape[0] == 3 and not labelled))
    if isinstance(images, Image.Image | bytes) or len(shape) == 2 or in_colour:
        raise ValueError(
            f"Expected a list of images, got what looks like one image{f' of shape {shape}' if shape else ''}: "
            "pass [image], or list(images) for a stack of grey ones."
        )
    return list(images)
