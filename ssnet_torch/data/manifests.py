"""The one reader of CSV manifests."""

import csv
import decimal
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ssnet_torch.data.folders import SPLITS
from ssnet_torch.data.tables import unprotect

logger = logging.getLogger(__name__)

_COLUMNS = ("path", "labels", "split")
# How R, pandas, databases and spreadsheets write a missing value.
_MISSING = re.compile(r"NA|<NA>|#?N/A|n/a|NaN|nan|NULL|null|\\N|#[A-Z/0]+[!?]")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
# A list as Python, NumPy or JSON writes it.
_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED.pattern})[\s,]*)*[\])}}]")


class Row(NamedTuple):
    """One image of a manifest, and the line that lists it."""

    path: Path
    labels: tuple[str, ...]
    split: str
    line: int


def read_manifest(path: str | os.PathLike[str]) -> list[Row]:
    """Read a UTF-8 CSV with the columns ``path``, ``labels`` (several joined by ``|``) and optionally ``split``.

    Paths are relative to the manifest. A row that repeats another counts once.

    Example:
        >>> import tempfile
        >>> path = Path(tempfile.mkdtemp(), "photos.csv")
        >>> _ = path.write_text("path,labels\\nbeach.jpg,sea|sand")
        >>> [(row.path.name, row.labels, row.split) for row in read_manifest(path)]
        [('beach.jpg', ('sand', 'sea'), 'train')]
    """
    path = Path(path)
    rows: dict[str, Row] = {}
    for line, cells in _records(path):
        where = f"{path}, line {line}"
        if not cells["path"]:
            raise ValueError(f"{where}: the path is empty.")
        if re.search(r"[\x00-\x1f]", cells["path"] + cells["labels"]):
            raise ValueError(f"{where}: the path or labels hold a line break or control character. Check the quotes.")
        split = SPLITS.get(cells.get("split", "train").casefold())
        if split is None:
            raise ValueError(f"{where}: the split is {cells['split']!r}, but must be train, val or test.")
        row = Row(path.parent / cells["path"].replace("\\", "/"), _labels(cells["labels"]), split, line)
        first = rows.setdefault(os.path.normpath(row.path), row)
        if (first.labels, first.split) != (row.labels, row.split):
            raise ValueError(
                f"{where}: {cells['path']} is also on line {first.line}, with another label or split. "
                "List each image once, with its labels joined by |."
            )
    if not rows:
        raise ValueError(f"{path} lists no images.")
    found = _whole_numbers_alike(list(rows.values()))
    _check_spelling(path, found)
    return found


def _labels(cell: str) -> tuple[str, ...]:
    cell = unicodedata.normalize("NFC", cell)
    parts = ["".join(quoted) for quoted in _QUOTED.findall(cell)] if _LIST.fullmatch(cell) else cell.split("|")
    return tuple(sorted({" ".join(part.split()) for part in parts} - {""}))


def _whole_numbers_alike(rows: list[Row]) -> list[Row]:
    """Where both ``1`` and ``1.0`` occur, as they do once pandas has saved some of the rows, read both as ``1``."""
    labels = {label for row in rows for label in row.labels}
    whole = {label: m[1] for label in labels if (m := re.fullmatch(r"(-?\d+)[.,]00?", label)) and m[1] in labels}
    return (
        [row._replace(labels=tuple(sorted({whole.get(x, x) for x in row.labels}))) for row in rows] if whole else rows
    )


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the cells by column name, for each row under the header that is not empty."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not UTF-8 text: give a folder, or a manifest saved as "CSV UTF-8".') from error
    start, separator, header = _header(path, lines)
    if unused := [name for name in header if name and name not in _COLUMNS]:
        logger.warning("%s: only path, labels and split are read, not %s.", path, ", ".join(unused))
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line, width = start + 1, max(i for i, name in enumerate(header, start=1) if name)
    try:
        for record in reader:
            cells = [unprotect(cell.strip()) for cell in record]
            if any(cells[width:]):
                raise ValueError(f"{path}, line {line}: more cells than the header has. Join several labels by |.")
            if any(cells) and _names(cells) != header:
                yield line, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: a quotation mark is out of place ({error}).") from error


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip().casefold() for cell in cells]
    return names if "labels" in names else ["labels" if name == "label" else name for name in names]


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. Whatever is above it is a title."""
    for number, line in enumerate(lines[:100], start=1):
        for separator in ",;\t":
            names = _names(next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)))
            if "path" in names and "labels" in names:
                if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise ValueError(f"{path}, line {number}: two columns are named {repeated[0]}.")
                return number, separator, names
    raise ValueError(
        f"{path} has no header with the columns path and labels, separated by commas, semicolons or tabs. "
        f"It starts with {''.join(lines[:1]).strip()[:60]!r}."
    )


def _check_spelling(path: Path, rows: list[Row]) -> None:
    """Refuse the slips that would otherwise pass as one more class."""
    lines = {label: row.line for row in reversed(rows) for label in row.labels}
    # "sea lion" may be one class beside "sea" and "lion", but not if every label with a space is made up like that.
    spaced = all(word in lines for label in lines for word in label.split()) and all(len(r.labels) < 2 for r in rows)
    spellings: dict[Any, str] = {}
    for label in sorted(lines, key=lines.__getitem__):
        where = f"{path}, line {lines[label]}"
        if _MISSING.fullmatch(label):
            raise ValueError(f"{where}: {label!r} looks like a missing label. Remove the row, or rename the class.")
        parts = re.split(r"\s*[,;]\s*|\s" if spaced else r"\s*[,;]\s*", label)
        if len(parts) > 1 and (all(part in lines for part in parts) or label[0] + label[-1] == "[]"):
            raise ValueError(f"{where}: {label!r} looks like several labels. Join them by |, or by _ if it is one.")
        first = spellings.setdefault(_meaning(label), label)
        if first != label:
            raise ValueError(
                f"{where}: {label!r} is spelled {first!r} on line {lines[first]}. "
                "Use one spelling, and join several labels by |."
            )


def _meaning(label: str) -> Any:
    """What two spellings of a label share: a number's value, or the words in any order and letter case."""
    if re.fullmatch(r"[-+]?\d+(\.\d*)?([eE][-+]\d\d?)?", label):
        return decimal.Decimal(label)
    # Single letters are classes in their own right, as in handwriting.
    return label if len(label) == 1 else tuple(sorted(re.split(r"[\s,;]+", label.casefold())))
