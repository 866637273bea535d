import importlib

import numpy as np
import pytest
import torch
from skimage import color

from ssnet_torch.kernels.slic import connectivity_cpu, op
from ssnet_torch.kernels.slic.lab import rgb_to_lab
from tests.reference import slic as reference


def test_lab_matches_scikit_image():
    rgb = torch.cat([torch.rand(500, 3), torch.rand(100, 3) / 20, torch.eye(3), torch.zeros(1, 3)]).double()
    np.testing.assert_allclose(rgb_to_lab(rgb), color.rgb2lab(rgb.numpy()), atol=0.1)


@pytest.mark.parametrize("operator", [op.slic, op.fast_slic], ids=["native", "fast-slic"])
def test_operator_is_well_registered(operator, device):
    if operator is op.fast_slic:
        pytest.importorskip("fast_slic")
    torch.library.opcheck(operator, (torch.rand(2, 3, 20, 17, device=device).mT, 6, 10.0))


def scattered_labels(height, width, count):
    """Noise, whose stray pieces mostly touch no kept one, and blocks, which make long runs."""
    noise = torch.randint(count, (2, height, width), dtype=torch.int32)
    noise[1] = noise[1].repeat_interleave(2, 0).repeat_interleave(5, 1)[:height, :width]
    return noise, torch.randint(4, (2, count, 3), dtype=torch.int32)


SHAPES = [(19, 23, 5), (12, 45, 2), (1, 300, 3), (30, 1, 4), (1, 1, 1)]


@pytest.mark.parametrize("shape", SHAPES)
def test_connectivity_follows_its_rules(shape):
    for labels, colors in zip(*scattered_labels(*shape), strict=True):
        expected = reference.connect(labels.numpy(), colors.numpy())
        labels = labels.long()
        connectivity_cpu.connect(labels.numpy(), colors.numpy())
        np.testing.assert_array_equal(labels, expected)
        reference.assert_superpixels(labels[None], shape[2])


@pytest.mark.triton
@pytest.mark.parametrize("shape", SHAPES)
def test_triton_connectivity_follows_its_rules(shape, triton_device):
    from ssnet_torch.kernels.slic import connectivity_cuda

    labels, colors = scattered_labels(*shape)
    result = connectivity_cuda.connect(labels.to(triton_device), colors.to(triton_device)).cpu()
    for b in range(2):
        np.testing.assert_array_equal(result[b], reference.connect(labels[b].numpy(), colors[b].numpy()))


@pytest.mark.triton
@pytest.mark.parametrize(
    ("batch", "height", "width", "count", "compactness"),
    [(1, 38, 37, 9, 10.0), (2, 3, 7, 2, 0.5), (1, 1, 9, 2, 1e5), (0, 4, 4, 2, 10.0)],
)
def test_triton_gives_the_same_labels_as_the_cpu(batch, height, width, count, compactness, triton_device):
    from ssnet_torch.kernels.slic import cuda

    images = reference.photos(height, width)[:batch].contiguous()
    images[:, :, 0, :3] = torch.tensor([torch.nan, -1.0, torch.inf])
    labels = cuda.slic(images.to(triton_device), op.plan_grid(height, width, count, compactness))
    assert torch.equal(labels.cpu(), op.slic(images, count, compactness))


POINTERS = {"images": "*fp32"} | dict.fromkeys(["sums", "choice", "largest", "out"], "*i64")
POINTERS |= dict.fromkeys(["linear", "root", "labels", "colors", "parent", "length", "size"], "*i32")


@pytest.mark.parametrize(
    "name",
    [
        "cuda.cluster",
        "cuda.label",
        *[f"connectivity_cuda.{step}" for step in ("runs", "unite", "elect", "choose", "follow")],
    ],
)
def test_triton_kernels_compile(name, compile_for_gpu):
    stem, step = name.split(".")
    module = importlib.import_module(f"ssnet_torch.kernels.slic.{stem}")
    kernel = getattr(module, f"{step}_kernel")
    constants = {argument: getattr(module, argument) for argument in kernel.arg_names if argument.isupper()}
    signature = {argument: POINTERS.get(argument, "i32") for argument in kernel.arg_names if argument.islower()}
    assert f".entry {step}_kernel" in compile_for_gpu(kernel, signature, constants)
