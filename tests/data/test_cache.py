import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ssnet_torch import create_model
from ssnet_torch.data import cache, cached_features
from tests.photos import BACKBONE


@pytest.fixture
def model():
    model = create_model("gap_matched", BACKBONE, pretrained=False, scales=[32])
    model.seen = []
    model.backbone.net.conv1.register_forward_pre_hook(lambda _, inputs: model.seen.append(len(inputs[0])))
    return model


def through_cache(model, images, folder):
    """How many images reach the backbone; the result must be what it is without the cache."""
    with torch.no_grad():
        expected = model(images)
        model.seen.clear()
        with cached_features(model, folder):
            torch.testing.assert_close(model(images), expected)
    return sum(model.seen)


def test_only_what_changed_is_computed_again(model, tmp_path):
    images = torch.rand(4, 3, 40, 40)
    assert through_cache(model, images, tmp_path) == 4
    assert through_cache(model, images.flip(0), tmp_path) == 0
    images[2, 0, 5, 5] = 0
    assert through_cache(model, images, tmp_path) == 1
    next(model.backbone.parameters()).data[0] += 1
    assert through_cache(model, images, tmp_path) == 4
    with torch.autocast("cpu"):
        assert through_cache(model, images, tmp_path) == 4
    model.stages.features.scales = (48,)
    assert through_cache(model, images, tmp_path) == 4


def test_a_reused_tensor_gets_its_new_maps_and_other_threads_pass_the_cache_by(model, tmp_path):
    images = torch.rand(3, 3, 40, 40)
    with torch.no_grad():
        expected = model(1 - images)
        with cached_features(model, tmp_path):
            model(images)
            torch.testing.assert_close(model(images.copy_(1 - images)), expected)
            with ThreadPoolExecutor() as pool:
                pool.submit(torch.no_grad()(model), images / 2).result()
                assert len(list(tmp_path.glob("*/*"))) == 6
                list(pool.map(lambda _: through_cache(model, images, tmp_path), range(8)))
    assert "run" not in vars(model.stages.features)


def test_recipes_share_the_layers_that_they_have_in_common(model, tmp_path):
    images, probe = torch.rand(2, 3, 40, 40), create_model("probe", BACKBONE, pretrained=False, scales=[32])
    probe.backbone.load_state_dict(model.backbone.state_dict())
    probe.seen = []
    probe.backbone.net.conv1.register_forward_pre_hook(lambda _, inputs: probe.seen.append(len(inputs[0])))
    assert [through_cache(each, images, tmp_path) for each in (probe, model, probe, model)] == [2, 2, 0, 0]


def test_ranks_share_one_limit(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SSNET_CACHE_GB", "1e-4")
    monkeypatch.setattr(cache, "rank_and_size", lambda: (0, 4))
    through_cache(model, torch.rand(12, 3, 40, 40), tmp_path)
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 1e5 / 4


def test_other_users_can_read_the_entries(model, tmp_path, monkeypatch):
    def not_the_owner(_):
        raise PermissionError

    images = torch.rand(2, 3, 40, 40)
    through_cache(model, images, tmp_path)
    (tmp_path / "usual").touch()
    assert {path.stat().st_mode for path in tmp_path.glob("*/*")} == {(tmp_path / "usual").stat().st_mode}
    monkeypatch.setattr(os, "utime", not_the_owner)
    assert through_cache(model, images, tmp_path) == 0


@pytest.mark.parametrize("ending", [b"", bytes(1000)])
def test_a_damaged_entry_is_replaced(model, tmp_path, ending):
    images = torch.rand(2, 3, 40, 40)
    through_cache(model, images, tmp_path)
    entry = next(tmp_path.glob("*/*"))
    entry.write_bytes(entry.read_bytes()[:-1000] + ending)
    assert [through_cache(model, images, tmp_path) for _ in range(2)] == [1, 0]


def test_the_limit_holds_and_other_files_are_spared(model, tmp_path, monkeypatch):
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab" / "notes.txt").write_text("mine")
    through_cache(model, torch.rand(12, 3, 40, 40), tmp_path)
    monkeypatch.setenv("SSNET_CACHE_GB", "2e-5")
    through_cache(model, torch.rand(12, 3, 40, 40), tmp_path)
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 20_000
    assert (tmp_path / "ab" / "notes.txt").read_text() == "mine"


def test_an_unusable_folder_costs_only_time(model, tmp_path):
    (tmp_path / "file").touch()
    assert through_cache(model, torch.rand(2, 3, 40, 40), tmp_path / "file" / "cache") == 2


def test_gradients_pass_the_cache_by(model, tmp_path):
    images = torch.rand(2, 3, 40, 40)
    through_cache(model, images, tmp_path)
    with cached_features(model, tmp_path):
        model(images).sum().backward()
    assert next(model.backbone.parameters()).grad.any()


def in_another_process(work):
    process = multiprocessing.get_context("fork").Process(target=lambda: (torch.set_num_threads(1), work()))
    process.start()
    return process


def test_a_run_killed_while_writing_an_entry_is_finished_by_the_next(model, tmp_path):
    images, whole = torch.rand(3, 3, 40, 40), Path.write_bytes
    writes = iter([whole, lambda path, _: (whole(path, b"half"), os.kill(os.getpid(), signal.SIGKILL))])

    def die_at_the_second():
        Path.write_bytes = lambda *arguments: next(writes)(*arguments)
        through_cache(model, images, tmp_path)

    process = in_another_process(die_at_the_second)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert [through_cache(model, images, tmp_path) for _ in range(2)] == [2, 0]


def test_two_runs_share_a_cache_while_each_evicts_from_it(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SSNET_CACHE_GB", "3e-5")
    images = torch.rand(12, 3, 40, 40)
    runs = [in_another_process(lambda: [through_cache(model, images, tmp_path) for _ in range(10)]) for _ in range(2)]
    for process in runs:
        process.join()
    assert [process.exitcode for process in runs] == [0, 0]
    assert through_cache(model, images, tmp_path) < 12
