import math

import pytest
import skimage.data
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssnet_torch.functional.features.dense_sift import dense_sift
from tests.reference import dense_sift as literal
from tests.reference.vlfeat_sift import LIBRARY, VLFeatSIFT

LUMA = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
FORMS = [{}, {"root": True, "opponent": True}, {"root": True, "opponent": True, "rotation_invariant": True}]


@pytest.fixture(params=[False, True], ids=["no_gradient", "gradient"])
def sift(request, device):
    """The function on each of its paths, with inputs and results on the CPU."""

    def run(images, *args, **options):
        features = dense_sift(images.to(device).detach().requires_grad_(request.param), *args, **options)
        return features.replace(**{name: value.detach().cpu() for name, value in features.tensors().items()})

    return run


@pytest.fixture(scope="module")
def photo():
    return F.avg_pool2d(torch.tensor(skimage.data.coffee()).permute(2, 0, 1)[None] / 255, 3)


@pytest.mark.skipif(LIBRARY is None, reason="VLFeat is not installed")
@pytest.mark.parametrize(("step", "size"), [(4, 4), (4, 6), (3, 5)])
@pytest.mark.parametrize(("flat_window", "least"), [(True, 0.999), (False, 0.99)])
def test_agrees_with_vlfeat(sift, photo, step, size, flat_window, least):
    vlfeat = VLFeatSIFT(*photo.shape[2:], step, size, flat_window)
    values, centres = map(torch.tensor, vlfeat((photo[0] * LUMA).sum(0).numpy()))
    features = sift(photo, step, size)
    assert (features.values[0] * values).sum(1).mean() > least
    assert_close(features.xy[0] * torch.tensor([200, 133]) - 0.5, centres.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("height", "width", "step", "size"), [(21, 30, 4, 4), (31, 24, 4, 6), (13, 13, 1, 4), (4, 9, 2, 1), (29, 20, 9, 3)]
)
def test_matches_the_literal_version(sift, height, width, step, size):
    images = torch.rand(2, height, width, 3).permute(0, 3, 1, 2)
    r, g, b = images[1].double()
    planes = [0.299 * r + 0.587 * g + 0.114 * b, r - g, r + g - 2 * b]
    expected = torch.stack([torch.tensor(literal.dense_sift(plane.numpy(), step, size)) for plane in planes], dim=1)
    assert_close(sift(images.double(), step, size).values[1], expected[:, 0])
    assert_close(sift(images, step, size, opponent=True).values[1], expected.flatten(1).float(), atol=1e-5, rtol=0)
    features = sift(images, step, size, root=True)
    assert_close(features.values[1] ** 2, F.normalize(expected[:, 0], p=1).float())
    assert_close(features.color, F.avg_pool2d(images, 3 * size + 1, step).flatten(2).mT)
    assert features.mask.all()


@pytest.mark.parametrize("angle", [0.1, math.pi / 4, 2.0, 3.5, 6.2])
def test_the_dominant_angle_of_a_ramp(sift, angle):
    ramp = torch.arange(20.0) * math.cos(angle) + torch.arange(16.0)[:, None] * math.sin(angle)
    found = sift((0.5 + ramp / 60).expand(1, 3, -1, -1)).angle
    assert_close(found, torch.full_like(found, angle), atol=1e-4, rtol=0)


def test_both_paths_find_the_same_angles(photo):
    fast, plain = dense_sift(photo).angle, dense_sift(photo.double()).angle
    assert (fast - plain).cos().min() > 1 - 1e-6 and fast.min() >= 0 and fast.max() < math.tau


def test_a_quarter_turn_leaves_the_invariant_form_alone(sift):
    images = torch.rand(1, 3, 21, 29, dtype=torch.float64)
    a, b = (sift(x, rotation_invariant=True, opponent=True).values[0] for x in (images, images.rot90(1, (2, 3))))
    assert_close(a.view(3, 5, 384).rot90(), b.view(5, 3, 384))


def test_the_invariant_form_survives_other_turns(sift, photo):
    patches = photo[0].unfold(1, 65, 30).unfold(2, 65, 30).flatten(1, 2).transpose(0, 1)
    turn = torch.tensor([[math.cos(0.6), -math.sin(0.6), 0], [math.sin(0.6), math.cos(0.6), 0]])
    grid = F.affine_grid(turn.expand(len(patches), 2, 3), patches.shape, align_corners=True)
    turned = F.grid_sample(patches, grid, "bicubic", align_corners=True)

    def similarity(**options):
        a, b = (sift(x, 20, 8, **options).values[:, 4] for x in (patches, turned))
        return (a * b).sum(1).median()

    assert similarity(rotation_invariant=True) > 0.95 > 0.8 > similarity()


@pytest.mark.parametrize("options", FORMS)
def test_flat_patches_give_zeros_and_zero_gradients(sift, device, options):
    images = torch.stack([torch.zeros(3, 16, 20), torch.ones(3, 16, 20), 0.5 + 1e-5 * torch.randn(3, 16, 20)])
    features = sift(images, **options)
    assert not features.values.any() and not features.angle.any()
    features = dense_sift(images.requires_grad_().to(device), **options)
    (features.values.sum() + features.angle.sum()).backward()
    assert not images.grad.any()


def test_an_edge_of_one_grey_level_is_seen_and_grey_has_no_colour(sift):
    images = torch.full((1, 3, 25, 25), 100 / 255)
    images[..., 12:] = 101 / 255
    assert_close(sift(images, 4, 8, opponent=True).values.view(3, 128).norm(dim=1), torch.tensor([1.0, 0, 0]))


@pytest.mark.parametrize("options", FORMS)
def test_gradients(device, options):
    def outputs(x):
        features = dense_sift(x, 3, 2, **options)
        return features.values, features.angle, features.color

    images = torch.rand(2, 3, 9, 11, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(outputs, images, eps=1e-8, fast_mode=True, nondet_tol=1e-9)
    edge = (torch.arange(11, device=device) > 4).float().repeat(1, 3, 9, 1).requires_grad_()
    sum(output.sum() for output in outputs(edge)).backward()
    assert edge.grad.isfinite().all()


@pytest.mark.parametrize("options", FORMS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_pixel_spoils_only_its_image(sift, options, bad):
    images = torch.rand(3, 3, 16, 30)
    images[1, 2, 15, 29] = bad
    values = sift(images, **options).values
    assert values[1].isnan().all()
    assert_close(values[2:], sift(images[2:], **options).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", FORMS)
def test_no_images(sift, options):
    features = sift(torch.rand(0, 3, 16, 20), **options)
    assert features.values.shape == (0, 2, 384 if options else 128) and features.xy.shape == (0, 2, 2)


@pytest.mark.parametrize("options", FORMS)
def test_half_precision(sift, device, options):
    images = torch.rand(2, 3, 16, 20).bfloat16()
    expected = sift(images.float(), **options).values
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(sift(images, **options).values, expected)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((3, 20, 20), {}, "shape"), ((1, 3, 12, 40), {}, "13 pixels"), ((1, 3, 20, 20), {"step": 0}, "at least 1")],
)
def test_bad_input(shape, options, message):
    with pytest.raises(ValueError, match=message):
        dense_sift(torch.rand(shape), **options)


def test_compiles_again_for_other_settings():
    compiled, images = torch.compile(dense_sift, fullgraph=True, backend="eager"), torch.rand(1, 3, 16, 20)
    for step, size in (4, 4), (3, 2):
        assert_close(compiled(images, step, size).values, dense_sift(images, step, size).values)
