"""Where results go, so that they neither replace the data nor become part of it."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ssnet_torch.runtime.files import check_writable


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


def check_output(target: str | os.PathLike[str], signature: bytes, suffixes: Sequence[str] = ()) -> None:
    """Find out before long work that a result can be written, and would replace nothing but an earlier one like it.

    Args:
        target: The file to write.
        signature: A regular expression that is found in the first kilobyte of such a result.
        suffixes: If given, the name must end in one of these or in none, so that it does not promise another format.
    """
    check_writable(target)
    path = Path(target)
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not re.search(signature, file.read(1024), re.DOTALL):
                raise ValueError(
                    f"That would overwrite {target}, which is not an earlier result of this command: name another file."
                )
    if suffixes and path.suffix.lower() not in ("", *suffixes):
        raise ValueError(f"Cannot write {target} as a {path.suffix} file: end its name in {' or '.join(suffixes)}.")


def table_signature(columns: Sequence[str]) -> bytes:
    """For :func:`check_output`: a CSV file whose header starts with these columns."""
    return rb"^(\xef\xbb\xbf)?" + re.escape(",".join(columns).encode())
