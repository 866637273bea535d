import multiprocessing

import pytest
import torch
from PIL import Image

from ssnet_torch import create_model
from ssnet_torch.data import ImageSet, UnreadableImage, read_image
from ssnet_torch.models.inference import batches_for, run_files
from ssnet_torch.training import outputs_for
from tests.photos import BACKBONE, labelled, write_classes


def test_outputs_are_the_model_s_own_even_inside_compile_s_wrapper():
    model, images = create_model("gap", BACKBONE, 3, pretrained=False, scales=[32]), labelled(2)[0]
    compiled = torch.compile(model, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        for given in (model, compiled):
            torch.testing.assert_close(outputs_for(given, ImageSet.from_paths(images), batch_size=4), model(images))
    with pytest.raises(ValueError, match="from_paths"):
        outputs_for(model, images)


@pytest.fixture
def photos(tmp_path):
    return sorted(write_classes(tmp_path, [3, 2, 2]).glob("*/*"))


def test_prediction_writes_no_cache_and_starts_no_process(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("SSNET_CACHE", str(tmp_path / "cache"))
    model = create_model("gap", BACKBONE, 3, pretrained=False, scales=[32])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: pytest.fail("a process was started"))
    assert outputs_for(model, ImageSet.from_paths(photos)).shape == (7, 3)
    assert not (tmp_path / "cache").exists()


def test_both_entries_keep_the_order_and_name_a_bad_file(photos, device):
    model = create_model("gap", BACKBONE, 3, pretrained=False, scales=[32]).eval().to(device)
    expected = model([read_image(path).to(device) for path in photos[2:]]).cpu()
    for path in photos[:2]:
        path.write_bytes(b"")
    batches = list(run_files(model, photos, model, batch_size=2))
    assert [path for batch in batches for path in batch.paths] == photos[2:]
    assert [len(batch.failures) for batch in batches] == [2, 0, 0, 0]
    torch.testing.assert_close(torch.cat([batch.values for batch in batches]), expected)
    assert not batches[1].values.is_inference()
    with pytest.raises(UnreadableImage, match=r"0\.png: the file is empty"):
        outputs_for(model, ImageSet.from_paths(photos))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_large_file_is_read_at_the_size_that_the_network_needs(tmp_path, suffix):
    Image.new("RGB", (800, 400), (200, 100, 50)).save(tmp_path / f"a.{suffix}")
    network = torch.nn.Conv2d(3, 1, 1)
    network.pretrained_cfg = {"input_size": (3, 32, 32)}
    batches = batches_for(torch.nn.Sequential(network), ImageSet.from_paths([tmp_path / f"a.{suffix}"], ["a"]))
    for _ in range(2):
        (((image,), labels),) = batches
        assert image.shape == (3, 50, 100) and labels.tolist() == [0]
        assert (image[:, 9, 9] - torch.tensor([200, 100, 50])).abs().max() <= 2
