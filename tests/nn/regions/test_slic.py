import pytest
import torch
from torch.utils.data import DataLoader

from ssnet_torch.functional.regions.saliency import saliency
from ssnet_torch.functional.regions.slic import slic
from ssnet_torch.nn.regions.superpixels import SLIC
from tests.reference.slic import photos


def test_settings_reach_the_function(device):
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
