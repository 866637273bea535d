import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.dense_sift import dense_sift
from ssnet_torch.nn.dense_sift import DenseSIFT


def test_scales_are_joined(device):
    images = torch.randint(256, (2, 3, 30, 41), dtype=torch.uint8, device=device)
    module = DenseSIFT(5, (4, 8), opponent=True)
    features = module(images)
    assert features.values.shape == (2, 4 * 6 + 2 * 4, module.out_features)
    expected = dense_sift(images, 5, 8, root=True, opponent=True).values
    assert_close(features.values[features.scale == 1], expected.flatten(0, 1))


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
    module = DenseSIFT(3, (2,), rotation_invariant=rotation_invariant)
    images = torch.rand(2, 3, 12, 15, device=device, requires_grad=gradient)
    expected = module(images).values
    with torch.autocast(device.type, torch.bfloat16):
        values = torch.compile(module, fullgraph=True, backend="aot_eager")(images).values
    assert_close(values, expected)
    if gradient:
        assert_close(*(torch.autograd.grad(x.sum(), images) for x in (values, expected)), atol=1e-3, rtol=1e-3)


def test_exports_as_plain_torch(device):
    module, images = DenseSIFT(3, (2,), root=False), torch.rand(2, 3, 12, 15, device=device)
    program = torch.export.export(module, (torch.rand_like(images),))
    assert not any("ssnet_torch" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(images).values, module(images).values)


@pytest.mark.parametrize("options", [{"bin_sizes": ()}, {"step": 0}, {"max_side": 24}])
def test_bad_settings(options):
    with pytest.raises(ValueError, match="bin"):
        DenseSIFT(**options)
