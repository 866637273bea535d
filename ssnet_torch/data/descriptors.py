"""Write descriptors with their paths, without holding them all in memory."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ssnet_torch.runtime.files import atomic_path

SUFFIXES = (".npz", ".pt", ".pth")
# Both formats are zip files whose first entry starts with the paths.
SIGNATURE = rb"^PK(.{28}paths\.npy|.*data\.pkl.*\}q\x00\(X\x05\x00\x00\x00paths)"


def write_descriptors(path: str | os.PathLike[str], results: Iterable[tuple[Path, Tensor]]) -> None:
    """Save ``paths`` and float32 ``descriptors``: for ``torch.load`` in a .pt or .pth file, else for ``numpy.load``."""
    with atomic_path(path) as partial, tempfile.TemporaryFile(dir=partial.parent) as spool:
        names = []
        for name, descriptor in results:
            names.append(str(name))
            spool.write(descriptor.float().contiguous().numpy().data)
        spool.flush()
        descriptors = np.memmap(spool, np.float32, mode="c").reshape(len(names), -1)
        with partial.open("wb") as file:
            if partial.suffix.lower() in (".pt", ".pth"):
                torch.save({"paths": names, "descriptors": torch.from_numpy(descriptors)}, file)
            else:
                np.savez(file, paths=names, descriptors=descriptors)
