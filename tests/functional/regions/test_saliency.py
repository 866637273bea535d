import numpy as np
import pytest
import torch

from benchmarks import regions
from ssnet_torch.functional.regions.saliency import bottleneck_distance, saliency, select_salient
from ssnet_torch.functional.regions.slic import slic
from ssnet_torch.nn import Superpixels
from tests.reference import saliency as reference
from tests.reference.slic import disc, photos


@pytest.mark.parametrize("count", [1, 2, 17, 130])
def test_bottleneck_distance_matches_two_passes_over_the_spanning_tree(count, device):
    weights, seeds = reference.random_graphs(count)
    expected = [reference.bottleneck_distance(*graph) for graph in zip(weights.numpy(), seeds.numpy(), strict=True)]
    np.testing.assert_array_equal(bottleneck_distance(weights.to(device).mT, seeds.to(device)).cpu(), expected)


def test_bottleneck_distance_has_the_right_gradient(device):
    weights = torch.rand(2, 6, 6, dtype=torch.float64, device=device, requires_grad=True)
    seeds = torch.eye(2, 6, dtype=torch.bool, device=device)
    assert torch.autograd.gradcheck(lambda w: bottleneck_distance(w + w.mT, seeds), weights)


def test_bottleneck_distance_keeps_nan_to_its_own_graph(device):
    weights, seeds = (part.to(device) for part in reference.random_graphs(9))
    expected = bottleneck_distance(weights, seeds)
    weights[1, 2, 3] = weights[1, 3, 2] = expected[1] = torch.nan
    torch.testing.assert_close(bottleneck_distance(weights, seeds), expected, equal_nan=True)
    assert bottleneck_distance(weights[:0], seeds[:0]).shape == (0, 9)


@pytest.mark.parametrize(("count", "rounds"), [(30, 0), (30, 2), (100, 2), (100, 5), (3, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saliency_matches_the_equations(count, rounds, dtype, device):
    images = photos(60, 84).to(dtype)
    images = torch.cat([images, images[:1, :1].expand(-1, 3, -1, -1)])
    labels = slic(images, count)
    scores = saliency(images.to(device), labels.to(device), count + 2, rounds=rounds).cpu()
    assert scores.dtype == dtype
    for image, regions_of_image, score in zip(images, labels, scores, strict=True):
        pixels = image.permute(1, 2, 0).double().numpy()
        # scikit-image's matrix from RGB to XYZ differs from ours in the fourth digit.
        np.testing.assert_allclose(
            score, reference.saliency(pixels, regions_of_image.numpy(), count + 2, rounds), atol=3e-3
        )


def test_saliency_has_the_right_gradient(device):
    images = torch.rand(2, 3, 4, 8, dtype=torch.float64, device=device, requires_grad=True)
    labels = torch.arange(16, device=device).view(1, 4, 4).repeat_interleave(2, 2).expand(2, -1, -1)
    assert torch.autograd.gradcheck(lambda x: saliency(x, labels, 17), images, fast_mode=True, nondet_tol=1e-10)


@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        ([0.9, 0.1, 0.1], [0.0] * 3),
        ([0.1, 0.2, 0.9], [1.0] * 3),
        ([0.7] * 3, [0.3] * 3),
        ([0.8, 0.7, 0.1], [0.2, 0.5, 0.3]),
    ],
)
@pytest.mark.parametrize("centre", [(18, 44), (50, 12)])
@pytest.mark.parametrize("count", [25, 100])
def test_an_off_centre_disc_ranks_first(inside, outside, centre, count, device):
    image, mask = (part.to(device) for part in disc(inside, outside, centre))
    labels = slic(image, count)
    scores = saliency(image.requires_grad_(), labels, count)[0, labels[0]]
    assert scores[mask].min() > scores[~mask].max()
    assert torch.autograd.grad(scores.sum(), image)[0].isfinite().all()


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 500), (40, 40)])
@pytest.mark.parametrize("value", [0.0, 0.37, 1.0])
def test_nothing_is_salient_in_a_plain_image(size, value, device):
    image = torch.full((1, 3, *size), value, device=device, requires_grad=True)
    scores = saliency(image, slic(image), 100)
    assert scores.abs().max() < 1e-3
    assert torch.autograd.grad(scores.sum(), image)[0].isfinite().all()


def test_grey_equals_three_equal_channels(device):
    grey = photos(40, 56)[:, :1].to(device)
    labels = slic(grey, 20)
    torch.testing.assert_close(saliency(grey, labels, 20), saliency(grey.repeat(1, 3, 1, 1), labels, 20))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_pixel_spoils_its_own_image_only(poison, device):
    images = photos(40, 56).to(device).repeat(2, 1, 1, 1)
    labels = slic(images, 20)
    expected = torch.cat([saliency(images[b : b + 1], labels[b : b + 1], 20) for b in range(4)])
    images[2, 1, 20, 30], expected[2] = poison, torch.nan
    torch.testing.assert_close(saliency(images, labels, 20), expected, equal_nan=True)
    assert saliency(images[:0], labels[:0], 20).shape == (0, 20)


def test_saliency_finds_objects_on_ecssd(real_data):
    assert regions.saliency_quality(real_data / "ecssd100", regions.our_saliency)["AUC"] >= 0.87


@pytest.mark.parametrize(
    ("ratio", "expected"), [(0.01, [3]), (0.4, [0, 3]), (0.5, [0, 2, 3]), (0.8, [0, 2, 3, 5]), (1, [0, 2, 3, 4, 5])]
)
def test_selection_counts_used_regions_and_breaks_ties_by_label(ratio, expected, device):
    scores = torch.tensor([[0.5, torch.nan, 0.5, 0.9, 0.0, 0.5, 2.0]] * 2, device=device)
    used = torch.tensor([[1, 0, 1, 1, 1, 1, 0], [0] * 7], device=device).bool()
    assert select_salient(scores, used, ratio).nonzero().tolist() == [[0, region] for region in expected]


def test_bad_input_is_named():
    images, labels = torch.rand(1, 3, 4, 4), torch.arange(16).view(1, 4, 4)
    for wrong in labels + 1, labels - 1:
        with pytest.raises(ValueError, match="num_segments = 16"):
            saliency(images, wrong, 16)
    with pytest.raises(ValueError, match=r"labels of shape \(1, 4, 4\)"):
        saliency(images, labels[:, :2], 16)
    with pytest.raises(ValueError, match="divide by 255"):
        saliency(255 * images, labels, 16)
    for work in (lambda: saliency(images, labels, 100_000), lambda: Superpixels(100_000, saliency=False)):
        with pytest.raises(ValueError, match="num_segments=100000 is too many"):
            work()
    with pytest.raises(ValueError, match="bool seeds"):
        bottleneck_distance(torch.rand(1, 4, 4), torch.ones(1, 3).bool())
    with pytest.raises(ValueError, match="ratio"):
        select_salient(torch.rand(1, 4), torch.ones(1, 4).bool(), 80)
    with pytest.raises(ValueError, match="bool used"):
        select_salient(torch.rand(1, 4), torch.ones(1, 4), 0.5)
