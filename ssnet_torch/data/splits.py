"""Seeded splits. They depend on the seed and the images, but not on the order in which files were listed.

Copies of one picture never end on two sides of a split.
"""

import collections
import random
from collections.abc import Iterator

import torch

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.messages import first_few


def split_per_class(
    images: ImageSet, train_per_class: int, *, test_per_class: int | None = None, val_per_class: int = 0, seed: int = 0
) -> dict[str, ImageSet]:
    """Draw so many images of each class for "train" and for "val". "test" has the rest, up to ``test_per_class``.

    Copies of one picture count as one image, and only one of them is used.

    Example:
        >>> images = ImageSet.from_paths([f"{i}.jpg" for i in range(10)], ["cat", "dog"] * 5)
        >>> split_per_class(images, 2)
        {'train': ImageSet(4 images, 2 classes), 'test': ImageSet(6 images, 2 classes)}
    """
    if images.multilabel:
        raise ValueError("Multi-label images cannot be drawn by class: use their given split, or k folds.")
    if train_per_class < 1 or val_per_class < 0 or (test_per_class is not None and test_per_class < 1):
        raise ValueError("train_per_class and test_per_class must be at least 1, and val_per_class at least 0.")
    used = train_per_class + val_per_class
    strata = _shuffled_strata(images, seed)
    sizes = {name: len(strata.get(name, [])) for name in images.classes}
    if small := [f"{name!r} has {size}" for name, size in sizes.items() if size <= used]:
        counted = ", not counting copies" if sum(sizes.values()) < len(images) else ""
        raise ValueError(
            f"Each class needs {used + 1} images ({train_per_class} to train, {val_per_class} to validate and one to "
            f"test), but {first_few(small)}{counted}. Lower train_per_class."
        )
    parts = {
        "train": slice(train_per_class),
        "val": slice(train_per_class, used),
        "test": slice(used, None if test_per_class is None else used + test_per_class),
    }
    chosen = {split: sorted(group[0] for s in strata.values() for group in s[part]) for split, part in parts.items()}
    return {split: images.subset(rows) for split, rows in chosen.items() if rows}


def check_counts(train_per_class: int | None, val_per_class: int, test_per_class: int | None) -> None:
    """Refuse counts that would go unused, where :func:`split_per_class` is optional."""
    if train_per_class is None and (val_per_class or test_per_class):
        raise ValueError("val_per_class and test_per_class go with train_per_class.")


def hold_out(images: ImageSet, fraction: float, seed: int = 0) -> tuple[ImageSet, ImageSet]:
    """Split into ``(rest, held)``, holding that fraction of each class: at least one image, but never its last.

    Example:
        >>> images = ImageSet.from_paths([f"{i}.jpg" for i in range(12)], ["cat", "dog"] * 6)
        >>> hold_out(images, 1 / 3)
        (ImageSet(8 images, 2 classes), ImageSet(4 images, 2 classes))
    """
    if not 0 < fraction < 1:
        raise ValueError(f"The fraction to hold out must be between 0 and 1, got {fraction}.")
    labels, left = images.label_lists(), list(images.class_sizes().values())
    held: set[int] = set()
    for stratum in _shuffled_strata(images, seed).values():
        for group in stratum[: max(1, round(fraction * len(stratum)))]:
            taken = collections.Counter(k for i in group for k in labels[i])
            if all(left[k] > count for k, count in taken.items()):
                held.update(group)
                for k, count in taken.items():
                    left[k] -= count
    return _divide(images, held)


def k_folds(images: ImageSet, k: int, seed: int = 0) -> Iterator[dict[str, ImageSet]]:
    """Stratified folds, as k pairs of "train" and "test" in which each image is tested once.

    Example:
        >>> images = ImageSet.from_paths([f"{i}.jpg" for i in range(12)], ["cat", "dog"] * 6)
        >>> [(len(fold["train"]), len(fold["test"])) for fold in k_folds(images, 3)]
        [(8, 4), (8, 4), (8, 4)]
    """
    groups = [group for stratum in _shuffled_strata(images, seed).values() for group in stratum]
    if not 2 <= k <= len(groups):
        raise ValueError(
            f"The number of folds must be from 2 to the number of distinct images, {len(groups)}; got {k}."
        )
    tested = ({i for group in groups[fold::k] for i in group} for fold in range(k))
    return (dict(zip(("train", "test"), _divide(images, held), strict=True)) for held in tested)


def overlap(train: ImageSet, test: ImageSet) -> int:
    """How many of the ``test`` images are copies of one in ``train``.

    Example:
        >>> a, b, c = torch.rand(3, 3, 8, 8)
        >>> overlap(ImageSet.from_paths([a, b]), ImageSet.from_paths([b, c]))
        1
    """
    known = train.digests()
    return int(torch.isin(test.digests(), known[known != 0]).sum())


def _divide(images: ImageSet, held: set[int]) -> tuple[ImageSet, ImageSet]:
    return images.subset(i for i in range(len(images)) if i not in held), images.subset(sorted(held))


def _shuffled_strata(images: ImageSet, seed: int) -> dict[str, list[list[int]]]:
    """Each class's pictures, shuffled, each as the positions of its copies. Several labels count as the rarest."""
    labels, sizes = images.label_lists(), list(images.class_sizes().values())
    strata: dict[str, list[int]] = {}
    for i in sorted(range(len(images)), key=images.names.__getitem__):
        strata.setdefault(images.classes[min(labels[i], key=sizes.__getitem__)] if labels[i] else "", []).append(i)
    firsts = images.copies().tolist()
    groups: dict[int, list[int]] = collections.defaultdict(list)
    shuffled: dict[str, list[list[int]]] = {name: [] for name in sorted(strata)}
    for name, stratum in shuffled.items():
        # A stream for each class, so that adding a class leaves the others' draws alone.
        stream = random.Random(f"{seed} {name!a}")
        # Python promises the same random() in every version, but not the same shuffle().
        for i in sorted(strata[name], key=lambda _: stream.random()):
            if not groups[firsts[i]]:
                stratum.append(groups[firsts[i]])
            groups[firsts[i]].append(i)
    return shuffled
