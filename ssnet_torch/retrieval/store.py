"""An index's descriptors, in one flat file, and the table that says which image each row is.

A row is on the disk before the table names it, and is overwritten only while the table calls it dropped, so a crash at
any point leaves a whole index. A reader holds SQLite's shared lock while it uses the rows, and a commit waits for it.
"""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

DESCRIPTORS, TABLE = "descriptors.f32", "images.sqlite"
_FLOAT = np.dtype("<f4")
_SCHEMA = """
CREATE TABLE images (row INTEGER PRIMARY KEY, path BLOB, stamp TEXT, crc INTEGER, current INTEGER);
CREATE UNIQUE INDEX current_paths ON images (path) WHERE current;
CREATE INDEX dropped_rows ON images (row) WHERE NOT current;
"""
_WAIT_SECONDS = 3600
_DROP = "UPDATE images SET current = 0 WHERE path = ? AND current"


def damaged(folder: Path, cause: object) -> ValueError:
    return ValueError(f"The index in {folder} is damaged ({cause}): restore it, or delete it and index again.")


class Rows:
    """``(n, F)`` descriptors on disk. Each slice is mapped by itself, so those that are done with take no memory."""

    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self.path, self.shape = path, shape

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if not isinstance(rows, slice):
            return np.memmap(self.path, _FLOAT, "r", shape=self.shape)[rows]
        (start, stop, _), width = rows.indices(self.shape[0]), self.shape[1]
        return np.memmap(self.path, _FLOAT, "c", start * width * _FLOAT.itemsize, (stop - start, width))


class Snapshot:
    """A store as it stands, for the length of a ``with store.reading()`` block.

    Attributes:
        rows: All the descriptors.
        dropped: The numbers of the rows that no image has. There are none once a writer has finished.
    """

    def __init__(self, table: sqlite3.Connection, rows: Rows) -> None:
        self.table, self.rows = table, rows
        self.dropped: list[int] = [row for (row,) in table.execute("SELECT row FROM images WHERE NOT current")]

    def __len__(self) -> int:
        return self.rows.shape[0] - len(self.dropped)

    def rows_of(self, paths: Iterable[Path]) -> list[int]:
        """The rows of those images that the store has."""
        query = "SELECT row FROM images WHERE path = ? AND current"
        return [row for path in paths for (row,) in self.table.execute(query, [os.fsencode(path)])]

    def paths_of(self, rows: Iterable[int]) -> dict[int, Path]:
        """The images of some rows, whose descriptors are checked to be as they were written."""
        paths, row_bytes = {}, self.rows.shape[1] * _FLOAT.itemsize
        with self.rows.path.open("rb") as file:
            for row in rows:
                entry = self.table.execute("SELECT path, crc FROM images WHERE row = ?", [row]).fetchone()
                file.seek(row * row_bytes)
                if entry is None or zlib.crc32(file.read(row_bytes)) != entry[1]:
                    raise damaged(self.rows.path.parent, f"row {row} of {DESCRIPTORS} has changed")
                paths[row] = Path(os.fsdecode(entry[0]))
        return paths


class Store:
    """Any number of processes may read a store while one writes to it."""

    def __init__(self, folder: Path, width: int) -> None:
        self.folder, self.width, self.row_bytes = folder, width, width * _FLOAT.itemsize

    def create(self) -> None:
        """Start empty, in place of whatever is there."""
        for name in (DESCRIPTORS, TABLE):
            (self.folder / name).write_bytes(b"")
        with self._table() as table:
            table.executescript(_SCHEMA)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Snapshot]:
        """Keep the store as it is within a block. A writer waits for the block to end."""
        with self._table() as table:
            table.execute("BEGIN")
            yield Snapshot(table, Rows(self.folder / DESCRIPTORS, (self._count(table), self.width)))

    def stamps(self) -> dict[Path, str]:
        """Each current image, with the stamp that it was added under."""
        with self._table() as table:
            found = table.execute("SELECT path, stamp FROM images WHERE current ORDER BY row").fetchall()
        return {Path(os.fsdecode(path)): stamp for path, stamp in found}

    def append(self, paths: Sequence[Path], stamps: Sequence[str], descriptors: Tensor) -> None:
        """Add images, all or none, in place of any with the same paths."""
        values, names = descriptors.float().numpy().astype(_FLOAT, order="C"), [os.fsencode(path) for path in paths]
        with self._table() as table, (self.folder / DESCRIPTORS).open("r+b") as file:
            first = self._count(table)
            file.seek(first * self.row_bytes)
            file.write(values.data)
            file.flush()
            os.fsync(file.fileno())
            entries = zip(range(first, first + len(names)), names, stamps, map(zlib.crc32, values), strict=True)
            table.executemany(_DROP, zip(names))
            table.executemany("INSERT INTO images VALUES (?, ?, ?, ?, 1)", entries)

    def drop(self, paths: Iterable[Path]) -> None:
        """Take images out. Their rows stay in the file until :meth:`close_gaps`."""
        with self._table() as table:
            table.executemany(_DROP, zip(map(os.fsencode, paths)))

    def close_gaps(self) -> None:
        """Move the last rows into the places of dropped ones, and cut the file to the rows that are in use."""
        with self._table() as table, (self.folder / DESCRIPTORS).open("r+b") as file:
            gaps = [row for (row,) in table.execute("SELECT row FROM images WHERE NOT current ORDER BY row")]
            count = self._count(table) - len(gaps)
            if file.seek(0, os.SEEK_END) == count * self.row_bytes:
                return
            last = [row for (row,) in table.execute("SELECT row FROM images WHERE current AND row >= ?", [count])]
            moves = list(zip(gaps, last, strict=False))
            for gap, row in moves:
                file.seek(row * self.row_bytes)
                values = file.read(self.row_bytes)
                file.seek(gap * self.row_bytes)
                file.write(values)
            file.flush()
            os.fsync(file.fileno())
            table.execute("DELETE FROM images WHERE NOT current")
            table.executemany("UPDATE images SET row = ? WHERE row = ?", moves)
            table.commit()
            # Windows cannot cut a file that a reader has mapped.
            table.execute("BEGIN EXCLUSIVE")
            file.truncate(count * self.row_bytes)

    def _count(self, table: sqlite3.Connection) -> int:
        (count,) = table.execute("SELECT coalesce(max(row) + 1, 0) FROM images").fetchone()
        if (self.folder / DESCRIPTORS).stat().st_size < count * self.row_bytes:
            raise damaged(self.folder, f"{DESCRIPTORS} is cut short")
        return count

    @contextlib.contextmanager
    def _table(self) -> Iterator[sqlite3.Connection]:
        """A connection whose changes are committed together, when the block ends without error."""
        if missing := [name for name in (DESCRIPTORS, TABLE) if not (self.folder / name).is_file()]:
            raise damaged(self.folder, f"{missing[0]} is missing")
        try:
            with contextlib.closing(sqlite3.connect(self.folder / TABLE, timeout=_WAIT_SECONDS)) as table, table:
                yield table
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"):
                raise damaged(self.folder, f"{TABLE}: {error}") from error
            raise OSError(f"Cannot use {self.folder / TABLE}: {error}.") from error
