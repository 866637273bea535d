import pytest
import torch

from ssnet_torch.kernels.region_graph import cpu
from ssnet_torch.kernels.region_graph.op import region_graph_forward


def test_operator_is_well_registered(device):
    images = torch.rand(2, 3, 6, 5, device=device).mT.requires_grad_()
    torch.library.opcheck(region_graph_forward, (images, torch.randint(4, (2, 5, 6), device=device), 5))


def check(accumulate, height, width, device):
    count = 60
    images = torch.rand(2, 3, height, width)
    labels = torch.randint(count - 1, (2, height, width)).repeat_interleave(3, 2)[..., :width].contiguous()
    sums, contacts = torch.zeros(2, count, 4).double(), torch.zeros(2, count + 4, count).bool()
    results = sums.to(device, copy=True), contacts.to(device, copy=True)
    accumulate(images.to(device), labels.to(device), *results)

    for b, image in enumerate(labels):
        for region in range(count):
            sums[b, region, :3] = images[b][:, image == region].double().sum(1)
            sums[b, region, 3] = (image == region).sum()
        for first, second in (image[1:], image[:-1]), (image[:, 1:], image[:, :-1]):
            contacts[b, first, second] = contacts[b, second, first] = True
        contacts[b].diagonal().fill_(False)
        for side, regions in enumerate([image[0], image[-1], image[:, 0], image[:, -1]]):
            contacts[b, count + side, regions] = True
    torch.testing.assert_close(results[0].cpu(), sums, atol=1e-11, rtol=0)
    assert torch.equal(results[1].cpu(), contacts)


SIZES = [(17, 20), (1, 300), (9, 1), (1, 1)]


@pytest.mark.parametrize("size", SIZES)
def test_sums_and_contacts(size):
    check(cpu.accumulate, *size, "cpu")


@pytest.mark.triton
@pytest.mark.parametrize("size", SIZES)
def test_triton_sums_and_contacts(size, triton_device):
    from ssnet_torch.kernels.region_graph import cuda

    check(cuda.accumulate, *size, triton_device)


def test_triton_kernel_compiles(compile_for_gpu):
    from ssnet_torch.kernels.region_graph.cuda import BLOCK, accumulate_kernel

    signature = {"images": "*fp32", "labels": "*i64", "sums": "*fp64", "contacts": "*u8"}
    signature |= dict.fromkeys(["area", "width", "count"], "i32")
    assert ".entry accumulate_kernel" in compile_for_gpu(accumulate_kernel, signature, {"BLOCK": BLOCK})
