"""Search an index, and keep it up to date."""

import dataclasses
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.folders import list_images
from ssnet_torch.models.inference import Outputs, outputs_for, run_files
from ssnet_torch.retrieval.describer import Describer, finite
from ssnet_torch.retrieval.image_files import Paths, list_files, outdated, stamp
from ssnet_torch.retrieval.model_files import read, writing
from ssnet_torch.retrieval.reranking import SHORTLIST, reranked
from ssnet_torch.retrieval.search import exact_search
from ssnet_torch.retrieval.store import Store
from ssnet_torch.runtime.devices import autocast, usable_device

logger = logging.getLogger(__name__)

# The queries of one pass over the descriptors. A writer can have its turn between passes.
_QUERIES = 1024


class Match(NamedTuple):
    """An indexed image, and its distance from the query: Euclidean, or less where re-ranking has shortened it."""

    path: Path
    distance: float


@dataclasses.dataclass
class Changes:
    """How many files were added, read again, left alone, or dropped as they are gone; and why any could not be read."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)
    dropped: int = 0


@dataclasses.dataclass
class Index:
    """A searchable set of image files, kept in a folder. It comes from :func:`open_index`, and sees later additions.

    Attributes:
        device: Where images are described and searched; by default a GPU if there is one.
        precision: The backbone's: ``"32-true"``, ``"bf16-mixed"`` or ``"16-mixed"``.
        batch_size: Images in one pass. By default, as many as suit the device.
        rerank: Whether to shorten the distance to images whose neighbours are like the query's.
        skip_missing: Whether to leave images whose files are missing out of the results, unless they all are.

    Example:
        >>> import tempfile
        >>> from ssnet_torch.data import sample_folder
        >>> from ssnet_torch.retrieval import index_images
        >>> folder = tempfile.mkdtemp()
        >>> index, _ = index_images(sample_folder() / "cat", folder, "bow", settings={"num_codewords": 8})
        >>> index.add(sample_folder() / "cat" / "00.png")
        Changes(added=0, updated=0, unchanged=1, failures=[], dropped=0)
    """

    describer: Describer = dataclasses.field(repr=False)
    store: Store
    device: str | torch.device | None = None
    precision: str = "32-true"
    batch_size: int | None = None
    progress: bool = True
    rerank: bool = True
    skip_missing: bool = True

    def __post_init__(self) -> None:
        self._place = usable_device(self.device)
        self.describer.to(self._place)

    def __len__(self) -> int:
        with self.store.reading() as snapshot:
            return len(snapshot)

    @property
    def paths(self) -> list[Path]:
        """The indexed images."""
        return list(self.store.stamps())

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """A copy of the ``(n, F)`` float32 descriptors, and the ``(n,)`` paths of their images as text."""
        with self.store.reading() as snapshot:
            rows = np.setdiff1d(np.arange(snapshot.rows.shape[0]), snapshot.dropped)
            paths = np.array([str(path) for path in snapshot.paths_of(rows.tolist()).values()], dtype=str)
            return snapshot.rows[rows] if len(rows) else np.empty((0, self.store.width), np.float32), paths

    def describe(self, images: Sequence[Any]) -> np.ndarray:
        """The ``(Q, F)`` float32 descriptors of a list of paths, PIL images, arrays or tensors."""
        queries = ImageSet.from_paths(images)
        if not len(queries):
            return np.empty((0, self.store.width), np.float32)
        options: dict[str, Any] = {"batch_size": self.batch_size, "progress": self.progress}
        return finite(outputs_for(self.describer.model, queries, self._descriptors, **options)).numpy()

    def search(self, images: Sequence[Any], top: int = 10) -> list[list[Match]]:
        """The nearest indexed images, nearest first, for each of a list of paths, PIL images, arrays or tensors."""
        return self._matches(torch.from_numpy(self.describe(images)), top)

    def search_files(self, paths: Paths, top: int = 10) -> tuple[dict[Path, list[Match]], list[str]]:
        """The matches of each readable image among some files and folders, and a message for each other one."""
        batches = list(self._describe_files(list_images(paths)))
        readable, failures = [p for batch in batches for p in batch.paths], [f for b in batches for f in b.failures]
        matches = self._matches(finite(torch.cat([batch.values for batch in batches])), top) if readable else []
        return dict(zip(readable, matches, strict=True)), failures

    def add(self, paths: Paths) -> Changes:
        """Catch up with some files and folders: add new images, read changed ones again, and drop deleted ones."""
        with writing(self.store.folder):
            return self.update(*list_files(paths))

    def update(self, files: Sequence[Path], folders: set[Path]) -> Changes:
        """:meth:`add`, for a caller that holds the lock and has called ``list_files``. Each batch is saved."""
        known, stamps = self.store.stamps(), {file: stamp(file) for file in files}
        pending = [file for file in files if known.get(file) != stamps[file]]
        # A changed file must not be found by its old picture, even if it can no longer be read.
        self.store.drop(stale := outdated(known, stamps, folders))
        changes = Changes(unchanged=len(files) - len(pending), dropped=sum(file not in stamps for file in stale))
        for batch in self._describe_files(pending):
            if batch.paths:
                self.store.append(batch.paths, [stamps[file] for file in batch.paths], finite(batch.values))
            changes.updated += sum(file in known for file in batch.paths)
            changes.added += sum(file not in known for file in batch.paths)
            changes.failures += batch.failures
        self.store.close_gaps()
        return changes

    def prune(self) -> int:
        """Drop every image whose file is missing, also on a drive that is offline, and return how many."""
        with writing(self.store.folder):
            self.store.drop(missing := self._missing())
            self.store.close_gaps()
        return len(missing)

    def _missing(self) -> list[Path]:
        return [path for path in self.paths if not stamp(path)]

    def _descriptors(self, images: Any) -> Tensor:
        with autocast(self._place, self.precision):
            return self.describer(images)

    def _describe_files(self, files: Sequence[Path]) -> Iterator[Outputs]:
        return run_files(
            self.describer.model, files, self._descriptors, batch_size=self.batch_size, progress=self.progress
        )

    def _matches(self, queries: Tensor, top: int) -> list[list[Match]]:
        if top < 1:
            raise ValueError(f"top must be at least 1, got {top}.")
        found = self._nearest(queries, top)
        if not self.skip_missing or all(map(stamp, {match.path for matches in found for match in matches})):
            return found
        if len(missing := self._missing()) == len(self):
            logger.warning("None of the indexed files is in its place, so the matches name where they were.")
            return found
        logger.warning("Left out %d indexed image(s) whose files are missing, such as %s.", len(missing), *missing[:1])
        return self._nearest(queries, top, missing)

    def _nearest(self, queries: Tensor, top: int, without: Collection[Path] = ()) -> list[list[Match]]:
        found = []
        for some in queries.to(self._place).split(_QUERIES):
            with self.store.reading() as snapshot:
                skip = torch.tensor(snapshot.dropped + snapshot.rows_of(without), dtype=torch.int64)
                nearest = exact_search(some, snapshot.rows, max(top, SHORTLIST) if self.rerank else top, skip=skip)
                if self.rerank:
                    nearest = reranked(some, snapshot.rows, *nearest)
                distances, rows = (part[:, :top].cpu() for part in nearest)
                paths = snapshot.paths_of(rows.unique().tolist())
            for numbers, lengths in zip(rows.tolist(), distances.tolist(), strict=True):
                found.append([Match(paths[row], length) for row, length in zip(numbers, lengths, strict=True)])
        return found


def open_index(
    folder: str | os.PathLike[str], backbone: nn.Module | None = None, pool: nn.Module | None = None, **options: Any
) -> Index:
    """Open what :func:`index_images` or ``ssnet index`` wrote, offline and without running code from its files.

    Args:
        folder: The index.
        backbone, pool: Modules of your own that its model was built on, as for :func:`ssnet_torch.load`.
        **options: Those of :class:`Index`. In an index of format 1, ``rerank`` and ``skip_missing`` are off by default.

    Example:
        >>> import tempfile
        >>> from ssnet_torch.data import sample_folder
        >>> from ssnet_torch.retrieval import index_images
        >>> folder = tempfile.mkdtemp()
        >>> _ = index_images(sample_folder() / "cat", folder, "bow", settings={"num_codewords": 8})
        >>> len(open_index(folder))
        12
    """
    describer, store, version = read(Path(folder).expanduser().resolve(), backbone, pool)
    defaults: dict[str, Any] = {"rerank": version > 1, "skip_missing": version > 1}
    with store.reading():  # This finds a damaged table or a file that is cut short.
        return Index(describer, store, **defaults | options)
