"""Open a folder, a manifest or a Dataset as splits, checked before any long work."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch.utils.data import Dataset

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.folders import SPLITS, list_classes
from ssnet_torch.data.images import UnreadableImage
from ssnet_torch.data.intensity import common_range
from ssnet_torch.data.manifests import read_manifest
from ssnet_torch.data.messages import first_few

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Dataset


def open_data(
    source: Source | Mapping[str, Source],
    *,
    training: bool = True,
    multilabel: bool = False,
    skip_unreadable: bool = False,
    intensity_range: Sequence[float] | None = None,
) -> dict[str, ImageSet]:
    """Open labelled images as sets under "train", "val" and "test". Unsplit data is all under "train".

    Args:
        source: A folder of class folders, a folder of split folders of those, a CSV manifest, a torch or
            Hugging Face dataset, or a dict of those by split.
        training: Whether the data must be fit to train on: two classes or more, with two training images each.
        multilabel: Whether to give ``(n, K)`` labels even if no image has several.
        skip_unreadable: Whether to leave out unreadable images with a warning, instead of raising.
        intensity_range: The values that are black and white in images of more than 8 bits. By default they are
            found from the images.

    Example:
        >>> from ssnet_torch.data import sample_folder
        >>> images = open_data(sample_folder())["train"]
        >>> images.classes[:3], images.labels.shape
        (['astronaut', 'brick', 'cat'], torch.Size([96]))
    """
    opened = _open_each(source, multilabel) if isinstance(source, Mapping) else _open(source, multilabel)
    if not opened:
        raise ValueError("These images have no labels.")
    multilabel = multilabel or any(images.multilabel for images in opened.values())
    every = (name for images in opened.values() for name in images.classes)
    names = _trainable_classes(opened) if training else list(dict.fromkeys(every))
    order: list[str] = [key for key in ("train", "val", "test") if key in opened]
    splits = {key: opened[key].with_classes(names, multilabel) for key in order}
    splits = readable(splits, skip_unreadable)
    if training and skip_unreadable:
        _trainable_classes(splits)
    if training or intensity_range is not None:
        _share_scale(splits, intensity_range)
    return splits


def _share_scale(splits: dict[str, ImageSet], given: Sequence[float] | None) -> None:
    """Give all splits one scale: the given one, the one that the training set came with, or that of all the images."""
    for images in splits.values():
        images.scale_given |= given is not None
    if given is None and "train" in splits and not isinstance(splits["train"].scale, str):
        given = splits["train"].intensity_range
    extents = {f"{name} ({split})": extent for split in splits for name, extent in splits[split].extents().items()}
    scale = common_range(extents) if given is None else given
    for images in splits.values():
        images.intensity_range = scale


def _open_each(sources: Mapping[str, Source], multilabel: bool) -> dict[str, ImageSet]:
    splits = {}
    for name, source in sources.items():
        split = SPLITS.get(name.casefold())
        if split is None or split in splits:
            raise ValueError(f"Expected each of the splits train, val and test at most once, got {list(sources)}.")
        opened = _open(source, multilabel)
        if not opened:
            logger.warning("Left out the %s split, which has no labels.", name)
            continue
        if split not in opened and set(opened) != {"train"}:
            raise ValueError(f"{source} has no {split} split, only {' and '.join(opened)}.")
        splits[split] = opened[split if split in opened else "train"]
    return splits


def _open(source: Source, multilabel: bool) -> dict[str, ImageSet]:
    if not isinstance(source, str | os.PathLike):
        images = ImageSet.from_dataset(source)
        if images.labels is None:
            return {}
        # A subset keeps the names of all its parent's classes.
        return {"train": images.with_classes([name for name, size in images.class_sizes().items() if size])}
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"No such file or folder: {path}")
    if not path.is_dir():
        return _open_manifest(path, multilabel)
    return {
        split: ImageSet.from_paths(
            [file for files in folders.values() for file in files],
            [name for name, files in folders.items() for _ in files],
            list(folders),
        )
        for split, folders in list_classes(path).items()
    }


def _open_manifest(path: Path, multilabel: bool) -> dict[str, ImageSet]:
    rows = read_manifest(path)
    multilabel = multilabel or any(len(row.labels) > 1 for row in rows)
    if not multilabel and (bare := [row for row in rows if not row.labels]):
        raise ValueError(f"{path}, line {bare[0].line}: {bare[0].path.name} has no label. Add one, or remove the row.")
    splits = {split: [row for row in rows if row.split == split] for split in {row.split for row in rows}}
    return {
        split: ImageSet.from_paths([row.path for row in part], [r.labels if multilabel else r.labels[0] for r in part])
        for split, part in sorted(splits.items())
    }


def _trainable_classes(splits: dict[str, ImageSet]) -> list[str]:
    """The training classes, once it is sure that a classifier can be trained and scored on them."""
    if "train" not in splits:
        raise ValueError(f"There are no training images; the splits are {list(splits)}.")
    sizes = splits["train"].class_sizes()
    for size, amount in enumerate(("no training images", "only one training image")):
        if small := [repr(name) for name in sizes if sizes[name] == size]:
            raise ValueError(f"Class {first_few(small)} has {amount}: give each class at least two, or remove it.")
    if len(sizes) < 2:
        raise ValueError(
            f"Training needs at least two classes, but found only {list(sizes)}: "
            "give the folder that directly holds a folder for each class, or label more images."
        )
    for split, images in splits.items():
        if unseen := [repr(name) for name, size in images.class_sizes().items() if size and name not in sizes]:
            raise ValueError(f"Class {first_few(unseen)} is in {split} but not in train: add it there, or remove it.")
    return list(sizes)


def readable(splits: dict[str, ImageSet], skip: bool = False) -> dict[str, ImageSet]:
    """The splits, once every image has been read. Unreadable ones are named, in an error or else a warning."""
    failed = {split: images.unreadable() for split, images in splits.items()}
    lines = [f"{splits[split].title(i)}: {cause}" for split in splits for i, cause in failed[split].items()]
    if not lines:
        return splits
    listing = "  " + first_few(lines, "\n  ")
    if not skip:
        cure = "Mend or remove them, or in fit, test and evaluate set skip_unreadable"
        raise UnreadableImage(f"Cannot read {len(lines):,} image(s). {cure}:\n{listing}")
    if lost := [split for split, images in splits.items() if len(failed[split]) == len(images)]:
        raise UnreadableImage(f"None of the {lost[0]} images can be read:\n{listing}")
    logger.warning("Skipped %d unreadable image(s):\n%s", len(lines), listing)
    return {key: part.subset(i for i in range(len(part)) if i not in failed[key]) for key, part in splits.items()}
