"""Images of different sizes give the same features in one padded batch as alone."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssnet_torch import nn
from ssnet_torch.functional.core.local_features import move_padding_last
from ssnet_torch.functional.features.images import resize

SIZES = [(31, 44), (45, 26), (19, 19), (45, 44)]
EXTRACTORS = {
    "sift": lambda: nn.DenseSIFT(3, (2, 5), mirror=True, contrast=0.5),
    "turned_sift": lambda: nn.DenseSIFT(4, (4,), opponent=True, rotation_invariant=True),
    "cells": lambda: nn.CellFeatures(6),
    "keypoints": lambda: nn.CellFeatures(6, keypoints=7),
}


def smooth_noise(device):
    noise = [torch.rand(1, 3, 9, 9, dtype=torch.float64) for _ in SIZES]
    return [F.interpolate(x, size, mode="bicubic")[0].to(device) for x, size in zip(noise, SIZES, strict=True)]


def assert_as_alone(features, extractor, images):
    for index, image in enumerate(images):
        alone = extractor(image[None].cpu())
        for name, expected in alone.tensors().items():
            found = getattr(features, name)[index, : alone.mask.sum()].cpu()
            assert_close(found, expected[alone.mask], atol=1e-4, rtol=0)
        assert features.mask[index].sum() == alone.mask.sum()


@pytest.mark.parametrize("name", EXTRACTORS)
def test_a_padded_batch_equals_each_image_alone(name):
    extractor, images = EXTRACTORS[name](), smooth_noise("cpu")
    batch = torch.stack([F.pad(x, (0, 44 - x.shape[2], 0, 45 - x.shape[1]), mode="replicate") for x in images])
    features = extractor._extract(batch, torch.tensor(SIZES).to(batch))
    assert_as_alone(move_padding_last(features, extractor._count(45, 44)), extractor, images)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", EXTRACTORS)
def test_cuda_pads_a_list_of_images(name):
    extractor, images = EXTRACTORS[name](), smooth_noise("cuda")
    assert_as_alone(extractor(images), extractor, images)


def test_resizing_a_list_keeps_its_order(device):
    shades = [(10, 4), (20, 7), (30, 4), (40, 7), (50, 4)]
    images = [torch.full((3, side, 5), shade, dtype=torch.uint8, device=device) for shade, side in shades]
    assert_close(255 * resize(images, (3, 3))[:, 0, 1, 1].cpu(), torch.tensor([10.0, 20, 30, 40, 50]))
