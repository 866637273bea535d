import multiprocessing
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from ssnet_torch import create_model, list_recipes, load, save
from ssnet_torch.models.checkpoints import read_checkpoint, record_in
from tests.photos import BACKBONE, CLASSES, labelled
from tests.stored import FOLDER, Stages

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved(tmp_path):
    model = create_model("gap", BACKBONE, 2, pretrained=False)
    model.classes = ["=1+1", "chêne"]
    save(model, tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


@pytest.mark.parametrize("recipe", ["ssnet", "dspmk"])
def test_format_1_gives_the_logits_that_it_gave_when_written(recipe):
    model = load(FIXTURES / f"{recipe}_format_1.ckpt", backbone=nn.Conv2d(3, 6, 5, stride=4))
    assert model.classes == CLASSES
    expected = torch.load(FIXTURES / "logits_format_1.pt")[recipe]
    torch.testing.assert_close(model(labelled(2, first=30)[0]), expected, atol=2e-3, rtol=1e-3)


def test_a_newer_format_is_refused_by_name(saved):
    checkpoint = torch.load(saved)
    checkpoint["ssnet_torch"]["format_version"] = 99
    torch.save(checkpoint, saved)
    with pytest.raises(ValueError, match="format version 99"):
        load(saved)


def test_a_run_s_folder_is_answered_with_its_best_model(saved):
    with pytest.raises(FileNotFoundError, match="No such checkpoint") as raised:
        load(saved.parent)
    assert "Did you mean" not in str(raised.value)
    best = saved.rename(saved.with_name("best.ckpt"))
    with pytest.raises(FileNotFoundError, match=re.escape(f"Did you mean {best}?")):
        load(saved.parent)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code_from_the_file(tmp_path):
    torch.save(MakesAFolder(tmp_path / "made"), tmp_path / "odd.ckpt")
    with pytest.raises(ValueError, match="not a checkpoint"):
        load(tmp_path / "odd.ckpt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_truncated_file_is_named(saved, kept):
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"model\.ckpt is damaged"):
        load(saved)


def test_being_killed_while_saving_leaves_the_earlier_file(saved):
    model = load(saved)

    def die_halfway():
        torch.save = lambda _, path: (Path(path).write_bytes(b"half"), os.kill(os.getpid(), signal.SIGKILL))
        save(model, saved)

    process = multiprocessing.get_context("fork").Process(target=die_halfway)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert load(saved).classes == ["=1+1", "chêne"]


def test_bytes_changed_inside_the_weights_are_noticed(saved):
    content = bytearray(saved.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 64] = b"\xff" * 64
    saved.write_bytes(content)
    with pytest.raises(ValueError, match="is damaged"):
        load(saved)


def test_settings_are_plain_data(tmp_path):
    save(create_model("drop_in", BACKBONE, pretrained=False), tmp_path / "model.ckpt")
    checkpoint = torch.load(tmp_path / "model.ckpt")
    checkpoint["ssnet_torch"]["blueprint"]["settings"]["pool_settings"] = {"x": {"class_path": "this.X"}}
    torch.save(checkpoint, tmp_path / "model.ckpt")
    with pytest.raises(ValueError, match="no setting 'x'"):
        load(tmp_path / "model.ckpt")
    assert "this" not in sys.modules


def test_a_name_that_promises_another_format_is_refused(saved):
    with pytest.raises(ValueError, match=r"end it in \.ckpt"):
        save(load(saved), saved.with_suffix(".safetensors"))


def unresolved(settings):
    """The settings that are None, but for those where None is a value in its own right."""
    inner = settings | (settings.get("pool_settings") or {})
    return {name for name, value in inner.items() if value is None} - {"out_features", "part_weights", "last_stride"}


@pytest.mark.parametrize("recipe", list_recipes())
def test_a_checkpoint_records_what_the_code_chose(recipe):
    settings = {"code_width": 8} if "paper" in recipe else {}
    assert not unresolved(create_model(recipe, Stages(), **settings).blueprint["settings"])


@pytest.mark.parametrize("name", ["ssnet_default", "gap_default", "gap_matched_default", "drop_in_ssnet"])
def test_the_migration_fills_in_what_format_1_left_to_the_code(name):
    checkpoint = read_checkpoint(FOLDER / f"{name}.ckpt")
    assert unresolved(checkpoint["ssnet_torch"]["blueprint"]["settings"])
    assert not unresolved(record_in(checkpoint, backbone=Stages())["blueprint"]["settings"])
