"""How an index names image files, and tells whether they have changed or gone."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ssnet_torch.data.folders import list_images

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def list_files(paths: Paths) -> tuple[list[Path], set[Path]]:
    """The images among some files and folders, and those folders, by names that hold from any working directory."""
    given = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    files = [path.parent.resolve() / path.name for path in list_images(given)]
    return files, {path.resolve() for path in given if path.is_dir()}


def stamp(file: Path) -> str:
    """A file's size and modification time, or nothing if it cannot be reached."""
    try:
        status = file.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def outdated(known: Mapping[Path, str], listed: Mapping[Path, str], folders: set[Path]) -> list[Path]:
    """The indexed files that a new listing shows to have been changed, deleted or renamed.

    Args:
        known, listed: The stamps of the files in the index, and of those in the listing.
        folders: The folders that were listed at any depth. Files elsewhere may just be offline.
    """
    parents = {file.parent for file in listed}
    new = {mark: file for file, mark in listed.items() if mark and file not in known and not file.is_symlink()}

    def is_outdated(file: Path) -> bool:
        if file in listed:
            return listed[file] not in ("", known[file])
        if known[file] in new and _is_other_name(file, new[known[file]]):
            return True
        return (file.parent in parents or not folders.isdisjoint(file.parents)) and _is_deleted(file)

    return list(filter(is_outdated, known))


def _is_other_name(old: Path, new: Path) -> bool:
    """Whether a file is still found by its old name, through a link or on a file system that ignores case."""
    return bool(stamp(old)) and old.samefile(new) and old.stat().st_nlink == 1


def _is_deleted(file: Path) -> bool:
    """Whether a file is missing from a folder that holds other things. An unmounted drive leaves an empty one."""
    try:
        file.lstat()
    except (FileNotFoundError, NotADirectoryError):
        nearest = next(parent for parent in file.parents if os.path.lexists(parent))
        return nearest.is_file() or any(nearest.glob("*"))
    except OSError:
        pass  # It cannot be reached just now.
    return False
