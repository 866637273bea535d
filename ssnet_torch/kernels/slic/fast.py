"""The fast-slic package, held to the same guarantees as our own SLIC."""

import numpy as np
import torch
from torch import Tensor

from ssnet_torch.kernels.slic.connectivity_cpu import connect
from ssnet_torch.kernels.threads import parallel_for

INSTALL = "pip install cython numpy wheel setuptools && pip install --no-build-isolation fast-slic"


def slic(images: Tensor, num_segments: int, compactness: float) -> Tensor:
    try:
        from fast_slic import Slic
    except ImportError as error:
        raise ValueError(f"The fast-slic backend is not installed. Use backend='native', or run: {INSTALL}") from error

    pixels = (images.nan_to_num().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().contiguous().numpy()
    labels = np.empty(pixels.shape[:3], np.int64)
    # More segments than pixels kill the process, and its labels are 16-bit.
    count = min(num_segments, images.shape[2] * images.shape[3], 32767)

    def segment(start: int, stop: int) -> None:
        for b in range(start, stop):
            # An object keeps its clusters from one image to the next, and its own threads hang forked workers.
            labels[b] = Slic(count, compactness=compactness, num_threads=1).iterate(pixels[b]).clip(0, count - 1)
            connect(labels[b], np.zeros((count, 3), np.int32))

    parallel_for(segment, len(labels))
    return torch.from_numpy(labels)
