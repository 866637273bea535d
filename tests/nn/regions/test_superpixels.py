import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

from ssnet_torch.functional.core.local_features import flatten_maps
from ssnet_torch.functional.regions.saliency import saliency, select_salient
from ssnet_torch.functional.regions.slic import slic
from ssnet_torch.nn import SalientFeatures, Superpixels
from ssnet_torch.nn.regions.superpixels import SLIC, GestaltSaliency
from tests.reference.slic import photos
from tests.reference.ssnet import labels_at

# Label 2 is unused, and 3 is not a rectangle. The second image is the first one transposed.
LABELS = torch.tensor([[0, 0, 0, 1], [3, 3, 3, 1], [3, 3, 4, 4], [3, 3, 4, 4]])
SCORES = torch.tensor([[0.2, 1.0, 0.0, 0.7, 0.1], [0.5, 0.0, 0.0, 0.5, 1.0]])


class GivenRegions(Superpixels):
    def forward(self, images):
        return torch.stack([LABELS, LABELS.T]).to(images.device), SCORES.to(images.device)


class Pixels(torch.nn.Module):
    def forward(self, images):
        return flatten_maps(images)


class TwoGrids(torch.nn.Module):
    def forward(self, images):
        return [flatten_maps(images), flatten_maps(images[..., ::2, ::3])]


def test_an_object_is_the_most_salient_at_any_size(device):
    images = [torch.zeros(3, 40 * zoom, 60 * zoom, device=device) for zoom in (1, 3)]
    for zoom, image in zip((1, 3), images, strict=True):
        image[0, 15 * zoom : 25 * zoom, 22 * zoom : 38 * zoom] = 1
    labels, scores = Superpixels(25, 60)(images)
    saliency = scores.gather(1, labels.flatten(1)).view_as(labels)
    assert (saliency[:, 30, 30] > 0.8).all() and (saliency[:, [0, -1]] < 0.2).all()
    assert scores.amax(1).tolist() == [1, 1]


@pytest.mark.parametrize(("regions", "size"), [(9, 24), (64, 112)])
def test_a_plain_image_is_evenly_salient(regions, size, device):
    shapes = [(30, 30), (1500, 2001), *torch.randint(1, 500, (20, 2)).tolist()]
    images = [torch.rand(3, 1, 1, device=device).expand(3, *shape) for shape in shapes]
    assert (Superpixels(regions, size)(images)[1] == 1).all()


@pytest.mark.parametrize("ground", [0, 128, 254])
def test_an_object_one_level_off_its_ground_is_salient(ground, device):
    image = torch.full((1, 3, 24, 24), ground, dtype=torch.uint8, device=device)
    image[..., 8:16, 8:16] += 1
    scores = Superpixels(9, 24, slic=False)(image)[1]
    assert (scores[0] > 0.5).tolist() == [cell == 4 for cell in range(9)]


def test_a_grid_without_saliency(device):
    labels, scores = Superpixels(5, 4, slic=False, saliency=False)(torch.rand(2, 3, 9, 7, device=device))
    assert labels.tolist() == [[[0, 0, 1, 1]] * 2 + [[2, 2, 3, 3]] * 2] * 2
    assert scores.tolist() == [[1] * 5] * 2


@pytest.mark.parametrize(
    ("ratio", "kept"),
    [(1, [[0, 1, 3, 4]] * 2), (0.5, [[1, 3], [0, 4]]), (0.01, [[1], [4]])],
    ids=["all", "half", "one"],
)
def test_features_of_the_most_salient_regions_are_kept(ratio, kept, device):
    images = torch.rand(2, 3, 8, 12, device=device)
    for features, plain in zip(
        SalientFeatures(TwoGrids(), GivenRegions(5), ratio)(images), TwoGrids()(images), strict=True
    ):
        assert_close(features.values, plain.values)
        for index, labels in enumerate([LABELS, LABELS.T]):
            region = labels_at(labels, plain.xy[index]).tolist()
            assert features.region[index].tolist() == [label if label in kept[index] else -1 for label in region]
            assert features.mask[index].tolist() == [label in kept[index] for label in region]
            assert_close(features.weight[index].cpu(), SCORES[index, region])


@pytest.mark.parametrize(("ratio", "kept"), [(1, [[0, 1, 3, 4]] * 2), (0.5, [[1, 3], [0, 4]])], ids=["all", "half"])
def test_crops_are_the_boxes_around_the_kept_regions(ratio, kept, device):
    images = torch.rand(2, 3, 448, 448, device=device)
    features = SalientFeatures(Pixels(), GivenRegions(5), ratio, crop_size=8)(images)
    for index, labels in enumerate([LABELS, LABELS.T]):
        assert features.region[index, features.mask[index]].unique().tolist() == kept[index]
        for label in kept[index]:
            y, x = (112 * along for along in torch.where(labels == label))
            box = images[index, None, :, y.min() : y.max() + 112, x.min() : x.max() + 112]
            expected, own = flatten_maps(F.interpolate(box, 8, mode="bilinear")), features.region[index] == label
            assert_close(features.values[index, own], expected.values[0], atol=1e-3, rtol=0)
            assert_close(features.xy[index, own], expected.xy[0])
            assert (features.weight[index, own].cpu() == SCORES[index, label]).all()


def test_a_bad_ratio_is_named():
    with pytest.raises(ValueError, match=r"\(0, 1\], got 0"):
        SalientFeatures(Pixels(), Superpixels(), 0)


def test_slics_settings_reach_the_function(device):
    images = photos(40, 56).to(device)
    assert torch.equal(SLIC(12, 30.0)(images), slic(images, 12, 30.0))
    assert not torch.equal(SLIC(12, 30.0)(images), SLIC(12)(images))


def test_bad_settings_fail_when_it_is_built():
    with pytest.raises(ValueError, match="Unknown SLIC backend"):
        SLIC(backend="skimage")


@pytest.mark.parametrize("backend", ["native", "fast-slic"])
def test_works_in_a_forked_worker_after_running_on_threads(backend, request):
    if backend == "fast-slic":
        pytest.importorskip("fast_slic")

    def regions(images):
        labels = SLIC(12, backend=backend)(images)
        return labels, saliency(images, labels, 12)

    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    images = photos(40, 56)
    expected = regions(images)
    (result,) = DataLoader(
        [images], None, collate_fn=regions, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(result, expected)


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
