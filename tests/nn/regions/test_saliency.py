import pytest
import torch

from ssnet_torch.functional.regions.saliency import saliency, select_salient
from ssnet_torch.nn.regions.superpixels import SLIC, GestaltSaliency
from tests.reference.slic import photos


class Regions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slic, self.saliency = SLIC(20), GestaltSaliency(20)

    def forward(self, images):
        labels = self.slic(images)
        scores = self.saliency(images, labels)
        return labels, scores, select_salient(scores, scores > 0, 0.5)


def test_settings_reach_the_function(device):
    images = photos(40, 56).to(device)
    labels = SLIC(20)(images)
    torch.testing.assert_close(GestaltSaliency(20, rounds=0)(images, labels), saliency(images, labels, 20, rounds=0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_changes_nothing(dtype, device):
    images = photos(40, 56).to(device, dtype)
    expected = Regions()(images.float())
    torch.testing.assert_close(Regions().to(dtype)(images), expected)
    with torch.autocast(device.type, dtype):
        torch.testing.assert_close(Regions()(images.float()), expected)


def test_compiles_whole_under_autocast(device):
    images = photos(40, 56).to(device).requires_grad_()
    expected = Regions()(images)
    with torch.autocast(device.type, torch.bfloat16):
        result = torch.compile(Regions(), fullgraph=True, backend="aot_eager")(images)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output[1].sum(), images) for output in (result, expected)))


def test_exports_for_any_size(device):
    sizes = dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)
    program = torch.export.export(Regions(), (photos(40, 56).to(device),), dynamic_shapes=[sizes])
    images = photos(33, 29).repeat(2, 1, 1, 1).to(device)
    torch.testing.assert_close(program.module()(images), Regions()(images))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_never_waits_for_the_gpu(request):
    images = photos(40, 56).cuda()
    expected = Regions()(images)
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    result = Regions()(images)
    torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(result, expected)
