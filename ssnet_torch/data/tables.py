"""Write results as CSV files that a spreadsheet opens rightly."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ssnet_torch.runtime.files import atomic_path

_FORMULA = re.compile(r"(?!-\d+$)\s*[-=+@]")


def write_csv(path: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a table atomically, in UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    Example:
        >>> import pathlib, tempfile
        >>> path = pathlib.Path(tempfile.mkdtemp(), "labels.csv")
        >>> write_csv(path, ["path", "label"], [["a.jpg", "=1+1"]])
        >>> path.read_text().splitlines()
        ['path,label', "a.jpg,'=1+1"]
    """
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_protect(cell) for cell in row] for row in (header, *rows))
    text = buffer.getvalue()
    # Excel garbles accents without a byte order mark, but scripts trip on one, so it is there only when needed.
    data = text.encode("ascii" if text.isascii() else "utf-8-sig", errors="backslashreplace")
    with atomic_path(path) as partial:
        partial.write_bytes(data)


def _protect(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str | os.PathLike) and _FORMULA.match(str(cell)) else cell


def unprotect(cell: str) -> str:
    """Take off the apostrophe that :func:`write_csv` puts before a would-be formula.

    Example:
        >>> unprotect("'=1+1"), unprotect("'tis")
        ('=1+1', "'tis")
    """
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
