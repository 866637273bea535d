"""Find the images, labels and class names in other libraries' datasets."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from ssnet_torch.data.labelling import plain

_IMAGE_COLUMNS = ("image", "img", "pixel_values", "path")
_LABEL_COLUMNS = ("label", "labels", "target", "class")

# The items, each one's label, and the class names.
Contents = tuple[list[Any], list[Any] | None, list[str] | None]


@dataclasses.dataclass(frozen=True, slots=True)
class Item:
    """An image of a wrapped dataset, not yet fetched."""

    dataset: Any
    index: int
    column: int | str = 0
    thread_safe: bool = False

    def fetch(self) -> Any:
        image = self.dataset[self.index][self.column]
        # Hugging Face stores an image as a file's bytes or its path.
        return image.get("bytes") or image.get("path") if isinstance(image, Mapping) else image


def unwrap(dataset: Any, image: str | None = None, label: str | None = None) -> Contents:
    """The contents of a map-style dataset of ``(image, label)`` or of dicts, whose columns may be named."""
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise ValueError(f"The {type(dataset).__name__} is empty or has no length: give a map-style Dataset.")
    if isinstance(dataset, Mapping):
        raise ValueError(f"This has the splits {', '.join(map(str, dataset))}: choose one, or give it to open_data.")
    if isinstance(getattr(dataset, "features", None), Mapping) and dataset.format["type"] != "custom":
        return _unwrap_table(dataset.with_format(None), image, label)
    if _merely_opens_files(dataset):
        return [path for path, _ in dataset.samples], [label for _, label in dataset.samples], dataset.classes
    first, indices = dataset[0], range(len(dataset))
    labels, classes = _stored_labels(dataset)
    columns: tuple[Any, Any] = (0, 1)
    if isinstance(first, Mapping):
        pictures = [name for name in first if isinstance(first[name], Image.Image)]
        columns = (
            _column("image", image, first, _IMAGE_COLUMNS, pictures),
            _column("label", label, first, _LABEL_COLUMNS),
        )
        classes = classes or _class_names(getattr(dataset, "features", {}).get(columns[1]))
    elif not isinstance(first, tuple | list) or len(first) < 2:
        raise ValueError(f"Expected a Dataset of (image, label) or of dicts, but it gives {type(first).__name__}.")
    # An attribute that merely looks like the labels is caught by comparing a few.
    if labels is None or any(labels[i] != plain(dataset[i][columns[1]]) for i in (0, len(dataset) // 2, indices[-1])):
        labels, classes = [plain(dataset[i][columns[1]]) for i in indices], None if labels else classes
    return [Item(dataset, i, columns[0]) for i in indices], labels, classes


def _unwrap_table(table: Any, image: str | None, label: str | None) -> Contents:
    """A Hugging Face dataset. Its files are left for our own reader, on threads."""
    features = table.features
    pictures = [name for name in features if type(features[name]).__name__ == "Image"]
    image = _column("image", image, features, _IMAGE_COLUMNS, pictures)
    label = _column("label", label, features, _LABEL_COLUMNS, [n for n in features if _class_names(features[n])])
    images = table.select_columns([image])
    if image in pictures:
        images = images.cast_column(image, type(features[image])(decode=False))
    else:
        images = images.with_format("numpy") if isinstance(images[0][image], list) else images
    labels, classes = table.select_columns([label])[:][label], _class_names(features[label])
    # The library marks a split whose labels are withheld by -1.
    withheld = classes and all(value in (-1, None) for value in labels)
    return [Item(images, i, image, thread_safe=True) for i in range(len(table))], None if withheld else labels, classes


def _column(kind: str, given: str | None, row: Mapping, usual: tuple[str, ...], typed: list[str] | None = None) -> str:
    """The column that was asked for; or the only one of the right type; or the only one with a usual name."""
    for found in [[given]] if given else [typed or [], [name for name in usual if name in row]]:
        if len(found) == 1 and found[0] in row:
            return found[0]
    raise ValueError(
        f"Cannot tell which of the columns {', '.join(row)} is the {kind}: "
        f"name it, as in ImageSet.from_dataset(dataset, {kind}=NAME)."
    )


def _class_names(feature: Any) -> list[str] | None:
    """The names of Hugging Face's ``ClassLabel``, or of a list of those."""
    return getattr(getattr(feature, "feature", feature), "names", None)


def _merely_opens_files(dataset: Any) -> bool:
    """Whether it is torchvision's ``ImageFolder`` as it comes, whose reader would turn 16-bit images white."""
    stock = type(dataset).__module__.startswith("torchvision.") and type(dataset).__name__ == "ImageFolder"
    changed = stock and (dataset.transform or dataset.target_transform)
    return stock and not changed and getattr(dataset.loader, "__name__", "") == "default_loader"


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
    stored = (plain(getattr(dataset, name, None)) for name in ("targets", "_labels", "labels", "y"))
    labels = next(([*map(plain, x)] for x in stored if isinstance(x, list | tuple) and len(x) == len(dataset)), None)
    classes = plain(getattr(dataset, "classes", getattr(dataset, "categories", None)))
    usable = isinstance(classes, list | tuple) and len(set(map(str, classes))) == len(classes)
    return labels, [str(name) for name in classes] if usable else None
