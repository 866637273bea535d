"""Where results go, so that they neither replace the data nor become part of it."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path


def unused_path(path: Path, suffix: str = "") -> Path:
    """The first of ``PATH``, ``PATH-2`` and so on, each with the suffix, that nothing is stored under."""
    paths = (Path(f"{path}{f'-{number}' if number > 1 else ''}{suffix}") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def new_run_folder(data: str | os.PathLike[str], suffix: str = "") -> Path:
    """An unused name after the data's, under ``runs/``, or under the hidden ``.runs/`` from inside the data."""
    root = Path(data).expanduser().resolve()
    return unused_path(Path(".runs" if joins_data(Path("runs"), root) else "runs", root.stem + suffix))


def joins_data(folder: Path, data: str | os.PathLike[str]) -> bool:
    """Whether listing the data would also find what is in a folder."""
    folder, root = folder.resolve(), Path(data).expanduser().resolve()
    return folder.is_relative_to(root) and not any(part.startswith(".") for part in folder.relative_to(root).parts)


def check_not_among(target: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse to write over a file that is being read, under any of its names."""
    if Path(target).exists() and any(Path(file).exists() and Path(target).samefile(file) for file in inputs):
        raise ValueError(f"That would overwrite {target}, which is one of the inputs: name another file.")
