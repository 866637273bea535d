"""The one lister of folders."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif"),
    *(".bmp", ".tif", ".tiff", ".tga", ".pbm", ".pgm", ".ppm", ".pnm"),
}
_SYSTEM = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
}


def list_images(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The images among some files and in some folders, at any depth, each once and in one order on every system.

    In folders, images are known by their suffix, and hidden and system entries are skipped. Other files are counted in
    one warning. A file that is named outright is always listed.

    Example:
        >>> from ssnet_torch.data import sample_folder
        >>> [path.name for path in list_images(sample_folder() / "cat")[:2]]
        ['00.png', '01.png']
    """
    given = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    found: list[Path] = []
    others: list[Path] = []
    for path in given:
        if not path.exists():
            raise FileNotFoundError(f"No such file or folder: {path}")
        found += _walk(path, others, set()) if path.is_dir() else [path]
    _report(others)
    if not found:
        raise ValueError(f"No images found in {', '.join(map(str, given)) or 'an empty list of paths'}.")
    return _each_once(found)


def list_classes(root: Path) -> dict[str, dict[str, list[Path]]]:
    """The images of each class of each split, from a folder of class folders or of split folders of those."""
    others: list[Path] = []
    strays: list[Path] = []
    splits = _split_folders(root)
    for entry in _entries(root) if splits else []:
        if entry not in splits.values():
            strays += _images_at(entry, others, set())
    listing: dict[str, dict[str, list[Path]]] = {}
    for split, folder in (splits or {"train": root}).items():
        classes = listing[split] = {}
        for entry in _entries(folder):
            images = _each_once(_images_at(entry, others, set()))
            if entry.is_dir():
                classes.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(images)
            else:
                strays += images
        if not any(classes.values()):
            raise ValueError(f"{folder} has no class folders with images: put each class's images in its own folder.")
    _report(others)
    if strays:
        logger.warning("Passed over %d image(s) outside the class folders, such as %s.", len(strays), strays[0])
    return listing


def _split_folders(root: Path) -> dict[str, Path]:
    folders = [entry for entry in _entries(root) if entry.is_dir()]
    splits: dict[str, Path] = {}
    for folder in folders:
        split = SPLITS.get(folder.name.casefold())
        if split and splits.setdefault(split, folder) != folder:
            raise ValueError(f"Both {splits[split]} and {folder} name the {split} split: keep one.")
    # A lone "train" beside "bus" and "car" is a class.
    return splits if len(splits) > 1 or len(splits) == len(folders) else {}


def _order(path: Path) -> list[str]:
    # macOS stores accents decomposed.
    return [unicodedata.normalize("NFC", part) for part in path.parts]


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden and system entries, or links up to a folder that holds it."""
    visible = (entry for entry in folder.iterdir() if entry.name[0] != "." and entry.name.casefold() not in _SYSTEM)
    real = Path(os.path.realpath(folder))
    return sorted((e for e in visible if not (e.is_symlink() and real.is_relative_to(os.path.realpath(e)))), key=_order)


def _walk(folder: Path, others: list[Path], visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() not in visited:
        visited.add(folder.resolve())
        for entry in _entries(folder):
            yield from _images_at(entry, others, visited)


def _images_at(entry: Path, others: list[Path], visited: set[Path]) -> Iterator[Path]:
    if entry.is_dir():
        yield from _walk(entry, others, visited)
    elif entry.suffix.casefold() in _SUFFIXES:
        yield entry
    else:
        others.append(entry)


def _each_once(paths: Iterable[Path]) -> list[Path]:
    first: dict[str, Path] = {}
    for path in sorted(paths, key=_order):
        first.setdefault(os.path.realpath(path), path)
    return list(first.values())


def _report(others: list[Path]) -> None:
    if others:
        logger.warning("Passed over %d file(s) that are not images, such as %s.", len(set(others)), others[0])
