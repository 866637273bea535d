import numpy as np
import pytest
import torch
from scipy.cluster.vq import vq

from ssnet_torch import create_model, fit
from ssnet_torch.nn.features.cells import CellFeatures


def blobs(count, size=(40, 56)):
    return torch.nn.functional.interpolate(torch.rand(count, 3, 10, 14), size, mode="bicubic").clamp(0, 1)


def fitted(recipe):
    return fit(create_model(recipe, num_codewords=12), [blobs(4)])


def test_a_key_point_s_cell_is_centred_on_it_and_takes_the_place_of_the_grid_s(device):
    image = torch.zeros(1, 3, 32, 48, device=device)
    image[..., 10:15, 18:23] = 1
    cells = CellFeatures(8, keypoints=1, center_bias=0)(image)
    pixels = (cells.xy[0].cpu() * torch.tensor([48, 32])).round()
    assert pixels[cells.region[0].cpu() == 1].tolist() == [[20, 12]]
    assert pixels[~cells.mask[0].cpu()].tolist() == [[20, 12]]
    assert cells.mask[0, -1] and cells.mask.sum() == 24


def test_the_descriptor_is_the_weighted_histograms_joined():
    model, image = fitted("roi_bow"), blobs(1)
    cells, words = model.stages.features(image), model.stages.pool
    expected = []
    for region, share in ((0, 0.75), (1, 0.25)):
        values = cells.values[cells.mask & (cells.region == region)]
        for rows, encoder in ((values[:, :72], words.color), (values[:, 72:], words.texture)):
            counts = np.bincount(vq(rows, encoder.codebook.centers)[0], minlength=12) ** 0.25
            expected.append(np.sqrt(share / 2) * counts / np.linalg.norm(counts))
    np.testing.assert_allclose(model(image)[0], np.concatenate(expected), atol=1e-6)


def test_an_image_with_no_key_points_is_described_by_its_grid():
    descriptor = fitted("roi_bow")(torch.full((1, 3, 40, 40), 0.6))[0]
    assert descriptor[:24].norm() == pytest.approx(1)
    assert not descriptor[24:].any()


@pytest.mark.parametrize("recipe", ["bow", "roi_bow"])
def test_odd_images_and_batch_mates(recipe):
    model, image = fitted(recipe), blobs(1)[0]
    spoilt = image.clone()
    spoilt[0, 3, 3] = torch.nan
    found = model([torch.rand(3, 1, 1), image, torch.rand(3, 50, 10_000), torch.zeros(3, 9, 70), spoilt])
    torch.testing.assert_close(found[:4].norm(dim=1), torch.ones(4))
    torch.testing.assert_close(found[1], model(image[None])[0])
    assert found[4].isnan().all()
    assert model(blobs(0)).shape == (0, model.out_features)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(image[None])[0], found[1])


@pytest.mark.parametrize("settings", [{"grid_size": 0}, {"roi_weight": 1.5}, {"keypoints": -1}], ids=str)
def test_wrong_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        create_model("roi_bow", **settings)
