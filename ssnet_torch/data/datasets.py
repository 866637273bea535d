"""Images with their labels, wherever they come from."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from ssnet_torch.data.images import as_image, find_unreadable, read_image
from ssnet_torch.data.threads import read_all


@dataclasses.dataclass(frozen=True)
class _Item:
    """An image of a wrapped dataset, not yet read."""

    dataset: Dataset
    index: int


@dataclasses.dataclass(eq=False, repr=False)
class ImageSet(Dataset):
    """A dataset of ``((3, H, W) image, label)`` whose labels are known without reading the images.

    Attributes:
        items: Paths or images.
        names: The paths as text, or each image's index in what the set was made from.
        labels: ``(n,)`` int64 indices into ``classes``, ``(n, K)`` float 0 or 1 when multi-label, or None.
        classes: The K class names.
        needed_side: The size that a model will resize the images to, if known. Much larger files are read smaller.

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

    @classmethod
    def from_paths(cls, paths: Iterable[Any], labels: Any = None, classes: Sequence[str] | None = None) -> "ImageSet":
        """Make a set from paths, or from anything else that :func:`as_image` takes.

        Args:
            paths: The n images.
            labels: For each image a name, a number or a list of names; or an ``(n, K)`` matrix of 0 and 1.
            classes: The names in order, which numbers then index. By default, the sorted labels.
        """
        if isinstance(paths, str | os.PathLike):
            raise ValueError(f"Expected a list of images, got the one path {paths}: list a folder with list_images.")
        items = list(paths)
        names = [str(item if isinstance(item, str | os.PathLike) else i) for i, item in enumerate(items)]
        if labels is None:
            return cls(items, names, None, list(classes or []))
        if len(labels) != len(items):
            raise ValueError(f"Got {len(items)} images but {len(labels)} labels.")
        return cls(items, names, *_encode(labels, classes))

    @classmethod
    def from_dataset(cls, dataset: Any) -> "ImageSet":
        """Wrap a torch Dataset of ``(image, label)``. It is read through only if it keeps no list of its labels."""
        if isinstance(dataset, ImageSet):
            return dataset
        if not hasattr(dataset, "__len__") or not len(dataset):
            raise ValueError(f"The {type(dataset).__name__} is empty or has no length: give a map-style Dataset.")
        first = dataset[0]
        if not isinstance(first, tuple | list) or len(first) < 2:
            raise ValueError(f"Expected a Dataset of (image, label), but it gives {type(first).__name__}.")
        indices = range(len(dataset))
        labels, classes = _stored_labels(dataset)
        # An attribute that merely looks like the labels is caught by comparing a few.
        if labels is None or any(labels[i] != _plain(dataset[i][1]) for i in (0, len(dataset) // 2, indices[-1])):
            labels, classes = [_plain(dataset[i][1]) for i in indices], None if labels else classes
        return cls.from_paths([_Item(dataset, i) for i in indices], labels, classes)

    @property
    def multilabel(self) -> bool:
        return self.labels is not None and self.labels.ndim == 2

    @functools.cached_property
    def thread_safe(self) -> bool:
        """Whether several threads may read at once, which is certain only of files."""
        return all(isinstance(item, str | os.PathLike) for item in self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        item = self.items[index]
        item = item.dataset[item.index][0] if isinstance(item, _Item) else item
        is_file = isinstance(item, str | os.PathLike)
        image = read_image(item, needed_side=self.needed_side) if is_file else as_image(item)
        return image, torch.tensor(-1) if self.labels is None else self.labels[index].clone()

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        return read_all(self.__getitem__, indices) if self.thread_safe else [self[index] for index in indices]

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images, {len(self.classes)} classes)"

    def subset(self, indices: Iterable[int] | Tensor) -> "ImageSet":
        """The images at some positions, in that order, with the same classes."""
        rows = [int(i) for i in indices]
        labels = None if self.labels is None else self.labels[rows]
        items, names = [self.items[i] for i in rows], [self.names[i] for i in rows]
        return dataclasses.replace(self, items=items, names=names, labels=labels)

    def membership(self) -> Tensor:
        """``(n, K)`` bool: whether each image belongs to each class."""
        if self.labels is None:
            raise ValueError("These images have no labels.")
        return self.labels > 0 if self.multilabel else self.labels[:, None] == torch.arange(len(self.classes))

    def class_sizes(self) -> dict[str, int]:
        """The number of images of each class."""
        return dict(zip(self.classes, self.membership().count_nonzero(0).tolist(), strict=True))

    def with_classes(self, classes: Sequence[str], multilabel: bool = False) -> "ImageSet":
        """The same images with their labels matched by name to other classes, and made multi-label if asked."""
        names: list[list[str]] = [[] for _ in self.items]
        for row, column in self.membership().nonzero().tolist():
            names[row].append(self.classes[column])
        labels = names if multilabel or self.multilabel else [name for (name,) in names]
        return ImageSet(self.items, self.names, *_encode(labels, classes))

    def unreadable(self) -> dict[int, str]:
        """The cause for the position of each image that cannot be read."""
        paths = {i: item for i, item in enumerate(self.items) if isinstance(item, str | os.PathLike)}
        failed = find_unreadable(paths.values())
        causes = {i: failed[path] for i, path in paths.items() if path in failed}
        # A dataset need not be safe to read from several threads.
        for i in (i for i in range(len(self)) if i not in paths):
            try:
                self[i]
            except OSError as error:
                causes[i] = str(error)
        return causes


def collate(batch: Sequence[tuple[Tensor, Any]]) -> tuple[list[Tensor], Tensor]:
    """A loader's ``collate_fn`` that gives a list of B ``(3, H, W)`` images, each at its own size, and their labels.

    Example:
        >>> images, labels = collate([(torch.rand(3, 4, 6), 1), (torch.rand(3, 5, 5), 0)])
        >>> images[1].shape, labels
        (torch.Size([3, 5, 5]), tensor([1, 0]))
    """
    return [image for image, _ in batch], torch.stack([torch.as_tensor(label) for _, label in batch])


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _encode(labels: Any, classes: Sequence[str] | None) -> tuple[Tensor, list[str]]:
    """Labels in any accepted form, as a tensor and the class names."""
    rows = [_plain(label) for label in _plain(labels)]
    several = any(isinstance(row, list | tuple | set | frozenset) for row in rows)
    rows = [row if isinstance(row, list | tuple | set | frozenset) else [row] for row in rows]
    values = {_plain(value) for row in rows for value in row}
    named = all(isinstance(value, str) for value in values)
    if not named and not all(isinstance(value, int | float) and value % 1 == 0 for value in values):
        raise ValueError("Labels must be all names or all whole numbers, with none missing.")
    widths = {len(row) for row in rows}
    if several and not named and values <= {0, 1} and len(widths) == 1 and widths != {1}:
        names = [str(name) for name in (range(len(rows[0])) if classes is None else classes)]
        if widths != {len(names)}:
            raise ValueError(f"The labels have {len(rows[0])} columns, but there are {len(names)} classes.")
        return torch.tensor(rows, dtype=torch.float32), names
    if classes is None:
        index = {value: i for i, value in enumerate(sorted(values))}
        names = [str(value if named else int(value)) for value in index]
    else:
        names = [str(name) for name in classes]
        index = {name if named else i: i for i, name in enumerate(names)}
    if unknown := sorted(values - index.keys()):
        raise ValueError(f"Unknown class {', '.join(map(repr, unknown))}: the classes are {', '.join(names)}.")
    # A column of numbers is one label for each image.
    if not several or (widths == {1} and not named):
        return torch.tensor([index[value] for (value,) in rows], dtype=torch.int64), names
    matrix = np.zeros((len(rows), len(names)), dtype=np.float32)
    for i, row in enumerate(rows):
        matrix[i, [index[value] for value in row]] = 1
    return torch.from_numpy(matrix), names


def _stored_labels(dataset: Any) -> tuple[list[Any] | None, list[str] | None]:
    """The labels and class names that a dataset keeps, under the attributes that torchvision's use."""
    if isinstance(dataset, Subset):
        labels, classes = _stored_labels(dataset.dataset)
        return labels and [labels[i] for i in dataset.indices], classes
    if isinstance(dataset, ConcatDataset):
        parts, names = zip(*map(_stored_labels, dataset.datasets), strict=True)
        if any(classes != names[0] for classes in names):
            raise ValueError("The parts of the ConcatDataset have different classes, so their labels do not match.")
        return [label for part in parts for label in part] if all(parts) else None, names[0]
    if getattr(dataset, "target_transform", None) is not None:
        return None, None
    stored = (_plain(getattr(dataset, name, None)) for name in ("targets", "_labels", "labels", "y"))
    labels = next(([*map(_plain, x)] for x in stored if isinstance(x, list | tuple) and len(x) == len(dataset)), None)
    classes = _plain(getattr(dataset, "classes", getattr(dataset, "categories", None)))
    usable = isinstance(classes, list | tuple) and len(set(map(str, classes))) == len(classes)
    return labels, [str(name) for name in classes] if usable else None
