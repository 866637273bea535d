"""Search an index, and keep it up to date."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.folders import list_images
from ssnet_torch.models.inference import Outputs, outputs_for, run_files
from ssnet_torch.retrieval.describer import Describer
from ssnet_torch.retrieval.model_files import read, writing
from ssnet_torch.retrieval.search import exact_search
from ssnet_torch.retrieval.store import Store
from ssnet_torch.runtime.devices import autocast, usable_device

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Match(NamedTuple):
    """An indexed image, and its Euclidean distance from the query."""

    path: Path
    distance: float


@dataclasses.dataclass
class Changes:
    """How many files were added, read again as they had changed, or left alone; and why any could not be read."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Index:
    """A searchable set of image files, kept in a folder. It comes from :func:`open_index`, and sees later additions.

    Attributes:
        device: Where images are described and searched; by default a GPU if there is one.
        precision: The backbone's: ``"32-true"``, ``"bf16-mixed"`` or ``"16-mixed"``.

    Example:
        >>> import tempfile
        >>> from ssnet_torch.data import sample_folder
        >>> from ssnet_torch.retrieval import index_images
        >>> folder = tempfile.mkdtemp()
        >>> index, _ = index_images(sample_folder() / "cat", folder, "bow", settings={"num_codewords": 8})
        >>> index.add(sample_folder() / "cat" / "00.png")
        Changes(added=0, updated=0, unchanged=1, failures=[])
    """

    describer: Describer = dataclasses.field(repr=False)
    store: Store
    device: str | torch.device | None = None
    precision: str = "32-true"
    batch_size: int = 16
    progress: bool = True

    def __post_init__(self) -> None:
        self._place = usable_device(self.device)
        self.describer.to(self._place)

    def __len__(self) -> int:
        rows, dropped = self.store.snapshot()
        return rows.shape[0] - len(dropped)

    @property
    def paths(self) -> list[Path]:
        """The indexed images."""
        return list(self.store.stamps())

    def search(self, images: Sequence[Any], top: int = 10) -> list[list[Match]]:
        """The nearest indexed images, nearest first, for each of a list of paths, PIL images, arrays or tensors."""
        queries = ImageSet.from_paths(images)
        if not len(queries):
            return []
        options: dict[str, Any] = {"batch_size": self.batch_size, "progress": self.progress}
        return self._matches(outputs_for(self.describer.model, queries, self._descriptors, cache=False, **options), top)

    def search_files(self, paths: Paths, top: int = 10) -> tuple[dict[Path, list[Match]], list[str]]:
        """The matches of each readable image among some files and folders, and a message for each other one."""
        batches = list(self._describe(list_images(paths)))
        readable, failures = [p for batch in batches for p in batch.paths], [f for b in batches for f in b.failures]
        matches = self._matches(torch.cat([batch.values for batch in batches]), top) if readable else []
        return dict(zip(readable, matches, strict=True)), failures

    def add(self, paths: Paths) -> Changes:
        """Add the images among some files and folders. Those already in are read again only if they have changed."""
        with writing(self.store.folder):
            return self.add_files(list_files(paths))

    def add_files(self, files: Sequence[Path]) -> Changes:
        """:meth:`add`, for a caller that holds the lock and has files from ``list_files``. Each batch is saved."""
        known, stamps = self.store.stamps(), {file: _stamp(file) for file in files}
        pending = [file for file in files if known.get(file) != stamps[file]]
        changes = Changes(unchanged=len(files) - len(pending))
        # A changed file must not be found by its old picture, even if it can no longer be read.
        self.store.drop(file for file in pending if file in known)
        for batch in self._describe(pending):
            if not batch.values.isfinite().all():
                raise ValueError("The model gave NaN or inf for some images. In half precision, try 32-true.")
            if batch.paths:
                self.store.append(batch.paths, [stamps[file] for file in batch.paths], batch.values)
            changes.updated += sum(file in known for file in batch.paths)
            changes.added += sum(file not in known for file in batch.paths)
            changes.failures += batch.failures
        return changes

    def prune(self) -> int:
        """Drop the images whose files are gone, and return how many."""
        with writing(self.store.folder):
            gone = [path for path in self.paths if not path.exists()]
            self.store.drop(gone)
        return len(gone)

    def _descriptors(self, images: Any) -> Tensor:
        with autocast(self._place, self.precision):
            return self.describer(images)

    def _describe(self, files: Sequence[Path]) -> Iterator[Outputs]:
        return run_files(
            self.describer.model, files, self._descriptors, batch_size=self.batch_size, progress=self.progress
        )

    def _matches(self, queries: Tensor, top: int) -> list[list[Match]]:
        descriptors, dropped = self.store.snapshot()
        distances, rows = exact_search(queries.to(self._place), descriptors, top, skip=dropped)
        paths = self.store.paths_of(rows.unique().tolist())
        found = zip(rows.tolist(), distances.tolist(), strict=True)
        return [[Match(paths[row], distance) for row, distance in zip(*query, strict=True)] for query in found]


def open_index(
    folder: str | os.PathLike[str], backbone: nn.Module | None = None, pool: nn.Module | None = None, **options: Any
) -> Index:
    """Open what :func:`index_images` or ``ssnet index`` wrote, offline and without running code from its files.

    Args:
        folder: The index.
        backbone, pool: Modules of your own that its model was built on, as for :func:`ssnet_torch.load`.
        **options: ``device``, ``precision``, ``batch_size`` and ``progress``: see :class:`Index`.

    Example:
        >>> import tempfile
        >>> from ssnet_torch.data import sample_folder
        >>> from ssnet_torch.retrieval import index_images
        >>> folder = tempfile.mkdtemp()
        >>> _ = index_images(sample_folder() / "cat", folder, "bow", settings={"num_codewords": 8})
        >>> len(open_index(folder))
        12
    """
    describer, store = read(Path(folder).expanduser().resolve(), backbone, pool)
    store.snapshot()
    return Index(describer, store, **options)


def list_files(paths: Paths) -> list[Path]:
    """Images under the names that an index knows them by, which are the same from every working directory."""
    return [path.parent.resolve() / path.name for path in list_images(paths)]


def _stamp(file: Path) -> str:
    try:
        status = file.stat()
    except OSError:
        return ""  # Reading the file will name the cause.
    return f"{status.st_size} {status.st_mtime_ns}"
