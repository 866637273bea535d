"""The one lister of folders."""

import collections
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from ssnet_torch.data.messages import first_few

logger = logging.getLogger(__name__)

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
_OTHER_SPLITS = re.compile(r"(dev|eval|evaluation|hold.?out|fold|split|part|set|batch)[\W_]?(\d*|[a-z])", re.IGNORECASE)
_YEAR = re.compile(r"(?<!\d)(19|20)\d\d")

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
        raise ValueError(f"No images found in {first_few(map(str, given)) or 'an empty list of paths'}.")
    return _each_once(found)


def list_classes(root: Path) -> dict[str, dict[str, list[Path]]]:
    """The images of each class of each split, from a folder of class folders or of split folders of those."""
    others: list[Path] = []
    strays: list[Path] = []
    splits = _split_folders(root)
    for entry in _entries(root) if splits else []:
        if not any(folder.is_relative_to(entry) for folder in splits.values()):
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
    if not splits:
        _check_not_splits(root, listing["train"])
    _report(others)
    if strays:
        logger.warning("Passed over %d image(s) outside the class folders, such as %s.", len(strays), strays[0])
    return listing


def _split_folders(root: Path) -> dict[str, Path]:
    folders = [entry for entry in _entries(root) if entry.is_dir()]
    named = [(SPLITS[folder.name.casefold()], folder) for folder in folders if folder.name.casefold() in SPLITS]
    # Names such as training_set and seg_test count too, but not a freight_train and a test_tube among many classes.
    worded = [(split, folder) for folder in folders if (split := _split_in(folder.name))]
    nested = any(split == "train" and len(_subfolders(_inside(folder))) > 1 for split, folder in worded)
    if nested and len({split for split, _ in worded}) > 1 and 2 * len(worded) >= len(folders):
        named = worded if len({split for split, _ in worded}) > len({split for split, _ in named}) else named
    splits: dict[str, Path] = {}
    for split, folder in named:
        if splits.setdefault(split, folder) != folder:
            raise ValueError(f"Both {splits[split]} and {folder} name the {split} split: keep one.")
    # A lone "train" beside "bus" and "car" is a class.
    found = len(splits) > 1 or len(splits) == len(folders)
    return {split: _inside(folder) for split, folder in splits.items()} if found else {}


def _split_in(name: str) -> str | None:
    """The split that one of a name's words stands for, as in ``training_set``, ``TestData`` or ``val2017``."""
    words = (re.sub("(set|data)$", "", word.casefold()) for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
    splits = {SPLITS[word] for word in words if word in SPLITS}
    return splits.pop() if len(splits) == 1 else None


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _inside(folder: Path) -> Path:
    """A folder, or the one of its own name that unpacking an archive put in it."""
    twin = folder / folder.name
    return twin if _entries(folder) == [twin] and twin.is_dir() and _subfolders(twin) else folder


def _check_not_splits(root: Path, classes: dict[str, list[Path]]) -> None:
    """Refuse would-be classes that look like splits, if most hold the same folders, which may be the classes."""
    inner = {name: _branches(paths) for name, paths in classes.items()}
    counts = collections.Counter(name for names in inner.values() for name in names)
    shared = {name for name, count in counts.items() if count > 1 and not _YEAR.search(name)}
    alike = [name for name, names in inner.items() if len(names & shared) > max(1, len(names) / 2)]
    if alike and 2 * len(alike) >= len(classes) and _look_like_splits(classes, shared):
        raise ValueError(
            f"In {root}, the folders {first_few(alike)} hold folders of the same names: {first_few(sorted(shared))}. "
            "If the inner ones are the classes, name the outer ones train, val and test, or give one of them. "
            "If the outer ones are, move the images up into them, or list them in a manifest."
        )


def _look_like_splits(outer: dict[str, list[Path]], inner: set[str]) -> bool:
    """Splits are named so; or else they are two or three, and fewer than their classes or led by a large one."""
    named = sum(bool(_split_in(name) or _OTHER_SPLITS.fullmatch(name)) for name in outer)
    *rest, largest = sorted(map(len, outer.values()))
    # Numbered folders are as often cameras or batches as classes.
    words = [name for name in inner if not re.search(r"\d", name)]
    return 2 * named >= len(outer) or (len(outer) <= 3 and (len(words) > len(outer) or largest >= 1.5 * sum(rest)))


def _branches(paths: list[Path]) -> set[str]:
    """The names of the folders at the level where some files' paths first part."""
    levels = zip(*(path.parts[:-1] for path in paths), strict=False)
    return next((names for names in map(set, levels) if len(names) > 1), set())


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
