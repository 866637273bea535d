import math

import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.features.dense_sift import dense_sift
from ssnet_torch.nn.features.dense_sift import DenseSIFT


def test_scales_are_joined(device):
    images = torch.randint(256, (2, 3, 30, 41), dtype=torch.uint8, device=device)
    module = DenseSIFT(5, (4, 8), opponent=True)
    features = module(images)
    assert features.values.shape == (2, 4 * 6 + 2 * 4, module.out_features)
    expected = dense_sift(images, 5, 8, root=True, opponent=True).values
    assert_close(features.values[features.scale == 1], expected.flatten(0, 1))


@pytest.mark.parametrize("opponent", [False, True])
def test_the_right_half_is_described_as_in_a_mirror(opponent, device):
    images = torch.rand(1, 3, 13, 25, device=device)
    left, right = (dense_sift(x, 4, 4, root=True, opponent=opponent).values for x in (images, images.flip(3)))
    values = DenseSIFT(4, (4,), opponent=opponent, mirror=True)(images).values
    assert_close(values, torch.cat([left[:, :2], right[:, :2].flip(1)], dim=1), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="upright"):
        DenseSIFT(mirror=True, rotation_invariant=True)


def test_contrast_of_a_ramp_beside_a_plain(device):
    images = (0.01 * torch.arange(-12, 13, device=device).relu()).expand(1, 3, 13, 25).clone().requires_grad_()
    module = DenseSIFT(6, (4, 2), contrast=2)
    values = module(images).values
    assert values.shape[2] == module.out_features
    slopes = [0, 0.005, 0.01] + 2 * [0, 0, 0.01, 0.01]
    assert_close(values[0, :, -1].cpu(), torch.tensor([2 * math.log(1 + slope / 0.003) for slope in slopes]))
    assert torch.autograd.grad(values[..., -1].sum(), images)[0].isfinite().all()


@pytest.mark.parametrize("rotation_invariant", [False, True])
def test_images_of_any_size_equal_each_alone(device, rotation_invariant):
    module = DenseSIFT(max_side=48, rotation_invariant=rotation_invariant)
    images = [torch.rand(3, *size, device=device) for size in ((1, 1), (2, 1000), (37, 45), (90, 60), (37, 45))]
    features = module(images)
    for i, image in enumerate(images):
        assert_close(features.values[i, features.mask[i]], module(image[None]).values[0], atol=1e-4, rtol=0)
    assert features.mask.any(1).all() and not features.values[0].any()


@pytest.mark.parametrize(("gradient", "rotation_invariant"), [(False, False), (True, True)])
def test_compiles_whole_under_autocast(device, gradient, rotation_invariant):
    module = DenseSIFT(3, (2,), rotation_invariant=rotation_invariant, mirror=not rotation_invariant, contrast=0.1)
    images = torch.rand(2, 3, 12, 15, device=device, requires_grad=gradient)
    expected = module(images).values
    with torch.autocast(device.type, torch.bfloat16):
        values = torch.compile(module, fullgraph=True, backend="aot_eager")(images).values
    assert_close(values, expected)
    if gradient:
        assert_close(*(torch.autograd.grad(x.sum(), images) for x in (values, expected)), atol=1e-3, rtol=1e-3)


def test_exports_as_plain_torch(device):
    module = DenseSIFT(3, (2,), root=False, mirror=True, contrast=0.1)
    images = torch.rand(2, 3, 12, 15, device=device)
    program = torch.export.export(module, (torch.rand_like(images),))
    assert not any("ssnet_torch" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(images).values, module(images).values)


@pytest.mark.parametrize("options", [{"bin_sizes": ()}, {"step": 0}, {"max_side": 24}])
def test_bad_settings(options):
    with pytest.raises(ValueError, match="bin"):
        DenseSIFT(**options)
