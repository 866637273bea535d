"""The stage and the recipe that docs/architecture.md shows work as written."""

import re
from pathlib import Path

import pytest
import torch

from ssnet_torch import fit, load, nn
from ssnet_torch.cli import main
from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.model import Method
from ssnet_torch.models.recipes import RECIPES
from tests.photos import BACKBONE, CLASSES, write_classes


@pytest.fixture(scope="module")
def shown():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
    names = {name: getattr(nn, name) for name in nn.__all__} | {"torch": torch, "nn": torch.nn, "Tensor": torch.Tensor}
    names |= {"LinearHead": LinearHead, "Method": Method}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)), names)
    return names


def test_the_stage_is_fitted(shown):
    rows = torch.randn(4, 5, 3)
    torch.testing.assert_close(fit(shown["Centre"](3), [rows])(rows), rows - rows.mean((0, 1)))


def test_the_recipe_serves_the_commands(shown, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "gmp", shown["gmp"])
    monkeypatch.chdir(tmp_path)
    write_classes(Path("photos"), [2, 2, 2])
    model = ["--model.recipe", "gmp", "--model.backbone", BACKBONE, "--model.pretrained", "false"]
    assert main(["fit", "--data.root", "photos", *model, "--model.settings.ridge", 2, "--trainer.devices", 1]) == 0
    loaded = load("runs/photos/best.ckpt")
    assert (loaded.classes, loaded.stages.pool.ridge) == (CLASSES, 2)
    assert main(["explain", "runs/photos/best.ckpt", "photos/down/0.png"]) == 0
    assert main(["index", "photos", "--out", "index", "--checkpoint", "runs/photos/best.ckpt"]) == 0
