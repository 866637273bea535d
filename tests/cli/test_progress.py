import re
import sys
from pathlib import Path

import pytest
from tqdm import tqdm

from ssnet_torch.cli import main
from tests.cli.test_commands import RANDOM, SMALL_MODEL
from tests.photos import write_splits

FROZEN = ["fit", "--data.root", "photos", *SMALL_MODEL]
TUNED = [*FROZEN, "--model.finetune", "true", "--trainer.max_epochs", 2, "--trainer.accelerator", "cpu"]
EVALUATE = ["evaluate", "photos", "--recipes", "gap,ssnet", "--no-pictures", *RANDOM]
CHOOSE = ["choose", "photos", "--recipe", "ssnet", "--try", "alpha=[0.5,1]", *RANDOM]


@pytest.fixture(autouse=True)
def _with_eager_bars(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ssnet_torch.runtime.progress.tqdm", lambda *a, **options: tqdm(*a, **options | {"delay": 0}))
    write_splits(Path("photos"))


def test_a_log_has_a_line_for_each_epoch_and_no_bars(capsys):
    assert main(TUNED) == 0
    out, err = capsys.readouterr()
    assert err == "Device: cpu\n" and out.replace("\n", "").isprintable()
    assert re.findall(r"^Epoch (\d) of 2: .*val_loss \d", out, flags=re.MULTILINE) == ["1", "2"]


@pytest.mark.parametrize(("command", "title"), [(EVALUATE, "Run 1 of 1, gap: Reading"), (CHOOSE, "Trial 2 of 2: Fit")])
def test_a_terminal_has_one_bar_at_a_time(command, title, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert title in err and "\n" not in err.removeprefix("Device: cpu\n") and "\r" not in out


@pytest.mark.parametrize(
    ("terminal", "option", "shown"),
    [(True, "devices=1", True), (True, "enable_progress_bar=false", False), (False, "callbacks=TQDMProgressBar", True)],
)
def test_lightning_s_bar_is_shown_in_a_terminal_or_when_asked_for(terminal, option, shown, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert main([*FROZEN, f"--trainer.{option}"]) == 0
    out = capsys.readouterr().out
    assert ("Testing" in out) == shown and "The model is" in out
