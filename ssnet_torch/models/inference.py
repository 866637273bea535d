"""Run a model over image files, on one device or many, without losing the good files to the bad."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ssnet_torch.data.images import UnreadableImage, read_image, read_together
from ssnet_torch.data.loading import image_loader
from ssnet_torch.models.inputs import prepare
from ssnet_torch.runtime.devices import to_device_of
from ssnet_torch.runtime.modes import evaluating
from ssnet_torch.runtime.progress import show_progress
from ssnet_torch.runtime.ranks import gather_steps, rank_and_size


@dataclasses.dataclass
class Outputs:
    """The ``(n, ...)`` results for n readable files, and the message for each file that could not be read."""

    paths: list[Path]
    values: Tensor
    failures: list[str]


def run_files(
    model: nn.Module,
    paths: Sequence[Path],
    function: Callable[[Any], Tensor],
    *,
    batch_size: int = 16,
    num_workers: int | None = None,
    progress: bool = True,
) -> Iterator[Outputs]:
    """Yield the results batch by batch, in the order of ``paths``. In a distributed run, every rank gets them all.

    Args:
        model: It runs where its weights are.
        paths: Image files; the same on every rank.
        function: What to call on the model's input, such as the model itself or ``model.describe``.
    """
    rank, size = rank_and_size()
    # Ranks take whole batches in turn, so that each step's results follow on from each other.
    own = [path for index, path in enumerate(paths) if index // batch_size % size == rank]
    loader = image_loader(_Files(own), batch_size, num_workers, collate_fn=list)

    def run(batch: list[Any]) -> Outputs:
        good = [(path, image) for path, image in batch if isinstance(image, Tensor)]
        values = torch.empty(0)
        if good:
            with evaluating(model):
                values = function(prepare(model, to_device_of(model, [image for _, image in good]))).cpu()
        return Outputs([path for path, _ in good], values, [cause for _, cause in batch if isinstance(cause, str)])

    for step in gather_steps(map(run, show_progress(loader, "Reading images", progress))):
        yield from step


class _Files(Dataset):
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Path, Tensor | str]:
        try:
            return self.paths[index], read_image(self.paths[index])
        except UnreadableImage as error:
            return self.paths[index], str(error)

    def __getitems__(self, indices: list[int]) -> list[tuple[Path, Tensor | str]]:
        return read_together(self.__getitem__, indices)
