import functools
import importlib.util
import sys

import pytest
import torch

from benchmarks import regions
from ssnet_torch.functional.regions.slic import slic
from tests.reference import slic as reference


@pytest.fixture(params=["native", "fast-slic"])
def segment(request):
    if request.param == "fast-slic" and not importlib.util.find_spec("fast_slic"):
        pytest.skip("fast-slic is not installed")
    return functools.partial(slic, backend=request.param)


@pytest.mark.parametrize("compactness", [10.0, 40.0, 200.0])
def test_agrees_with_the_loops_in_float64(compactness, device):
    """Rounding to integers moves a few pixels that lie on the edge between two clusters."""
    images = (reference.photos(48, 70) * 255).round() / 255
    for image, labels in zip(images, slic(images.to(device), 20, compactness).cpu(), strict=True):
        expected = reference.slic(image.permute(1, 2, 0).double().numpy(), 4, 5, compactness)
        assert (labels.numpy() == expected).mean() > 0.98


@pytest.mark.parametrize("size", [(3, 3), (1, 500), (500, 1), (1, 1), (2, 7), (61, 47), (2000, 10)])
def test_noise_gives_connected_labels_in_range(size, segment, device):
    images = torch.rand(2, 3, *size, device=device)
    for count, compactness in (100, 10.0), (100, 1.0), (1, 10.0), (7, 1e-3), (13, 1e6), (5000, 10.0):
        labels = segment(images, count, compactness)
        assert labels.shape == (2, *size) and labels.device == images.device
        reference.assert_superpixels(labels, count)


def test_a_plain_image_gives_the_grid(device):
    labels = slic(torch.full((1, 3, 30, 45), 0.3, device=device), 6)
    assert torch.equal(labels[0].cpu(), torch.arange(6).view(2, 3).repeat_interleave(15, 0).repeat_interleave(15, 1))


def test_no_region_crosses_a_sharp_edge(segment, device):
    image, mask = reference.disc([0.9, 0.1, 0.1], [0.2, 0.6, 0.3])
    labels = segment(image.to(device), 64)[0].cpu()
    assert not set(labels[mask].tolist()) & set(labels[~mask].tolist())


def test_the_form_of_the_input_does_not_matter(segment, device):
    pixels = (reference.photos(40, 56) * 255).byte().to(device)
    expected = segment(pixels / 255, 12)
    for images in pixels, pixels.double() / 255, (pixels / 255).to(memory_format=torch.channels_last):
        assert torch.equal(segment(images, 12), expected)
    assert torch.equal(segment(pixels[:, :1], 12), segment(pixels[:, :1].repeat(1, 3, 1, 1), 12))


def test_images_do_not_affect_each_other(segment, device):
    images = reference.photos(40, 56).to(device).repeat(2, 1, 1, 1)
    images[1, :, 5:20], images[1, 0, 30] = torch.nan, torch.inf
    labels = segment(images, 12)
    reference.assert_superpixels(labels, 12)
    assert torch.equal(labels, torch.cat([segment(image[None], 12) for image in images]))
    assert torch.equal(labels.cpu(), segment(images.cpu(), 12))
    assert segment(images[:0], 12).shape == (0, 40, 56)


@pytest.mark.parametrize(
    ("images", "settings", "message"),
    [
        (torch.rand(3, 8, 8), {}, "shape"),
        (torch.rand(1, 8, 8, 3), {}, "shape"),
        (torch.rand(1, 3, 0, 8), {}, "shape"),
        (torch.ones(1, 3, 8, 8).long(), {}, "uint8"),
        (255 * torch.rand(1, 3, 8, 8), {}, "divide by 255"),
        (torch.rand(1, 3, 8, 8), {"num_segments": 0}, "num_segments"),
        (torch.rand(1, 3, 8, 8), {"compactness": 0}, "compactness"),
        (torch.rand(1, 3, 8, 8), {"backend": "fast"}, "native, fast-slic"),
    ],
)
def test_bad_input_is_named(images, settings, message):
    with pytest.raises(ValueError, match=message):
        slic(images, **settings)


def test_a_missing_backend_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fast_slic", None)
    with pytest.raises(ValueError, match="pip install --no-build-isolation fast-slic"):
        slic(torch.rand(1, 3, 8, 8), backend="fast-slic")


def test_as_accurate_as_scikit_image_on_bsds(real_data):
    ours = regions.superpixel_quality(real_data / "bsds20", regions.our_slic)
    # scikit-image returns far fewer segments than it is asked for.
    theirs = regions.superpixel_quality(real_data / "bsds20", functools.partial(regions.skimage_slic, num_segments=140))
    assert ours["Segments"] <= theirs["Segments"]
    assert ours["ASA"] >= theirs["ASA"] - 0.005
    assert ours["Boundary recall"] >= theirs["Boundary recall"]
