"""Dense SIFT beside kornia and VLFeat's flat-window mode.

The alternatives are handed grey images and keep their own layouts. Ours also finds the grey, angles and colours.
"""

import skimage.data
import torch
from kornia.color import rgb_to_grayscale
from kornia.feature import DenseSIFTDescriptor

from benchmarks.timing import Case
from ssnet_torch.functional.features.dense_sift import dense_sift
from ssnet_torch.functional.features.images import resize
from ssnet_torch.kernels.dense_sift.op import grid_length
from tests.reference.vlfeat_sift import LIBRARY, VLFeatSIFT

STEP = 4


def case(device: torch.device, large: bool) -> Case:
    photos = [torch.tensor(photo()).permute(2, 0, 1) for photo in (skimage.data.coffee, skimage.data.chelsea)]
    images, bin_size = resize(photos * 4 if large else photos[:1], (240, 320)).contiguous().to(device), 4
    grey, (height, width) = rgb_to_grayscale(images), images.shape[2:]
    kornia = DenseSIFTDescriptor(spatial_bin_size=bin_size, stride=STEP, padding=0, rootsift=False)
    kornia.to(images.device).requires_grad_(False)
    alternatives = {"kornia": lambda: kornia(grey)}
    if LIBRARY and images.is_cpu:
        filters = [VLFeatSIFT(height, width, STEP, bin_size) for _ in grey]
        alternatives["VLFeat"] = lambda: [f(x[0].numpy())[0] for f, x in zip(filters, grey, strict=True)]

    def agree(ours: torch.Tensor, theirs: torch.Tensor | list) -> None:
        if isinstance(theirs, list):
            theirs, least = torch.stack([torch.from_numpy(values) for values in theirs]), 0.99
        else:
            # kornia's cells are half as wide and have no window, and it puts the orientation first.
            rows, columns = (grid_length(side, STEP, bin_size) for side in (height, width))
            theirs = theirs[..., :rows, :columns].unflatten(1, (8, 16)).permute(0, 3, 4, 2, 1).reshape(ours.shape)
            least = 0.85
        assert (ours * theirs).sum(-1).mean() > least

    work = f"Dense SIFT, B={len(images)}, {width} x {height}, step {STEP}, bin {bin_size}"
    return Case(work, lambda: dense_sift(images, STEP, bin_size).values, alternatives, agree)
