"""What the release stored still gives the same outputs, and its public names still take their arguments."""

import inspect
import json
import pkgutil

import pytest
import torch

from ssnet_torch import load, recipe_settings
from ssnet_torch.retrieval import open_index
from tests.photos import CLASSES, stripes
from tests.stored import FOLDER, NETWORKS, Stages, inputs

OUTPUTS, NAMES = (json.loads((FOLDER / name).read_text()) for name in ("outputs.json", "names.json"))


@pytest.mark.parametrize("name", OUTPUTS)
@torch.no_grad()
def test_a_checkpoint_gives_its_stored_outputs(name):
    stored = OUTPUTS[name]
    model = load(FOLDER / f"{name}.ckpt", backbone=NETWORKS[stored["network"]]())
    descriptors = model.describe(inputs(model))
    assert descriptors.shape == (2, stored["width"])
    every = -(-stored["width"] // 24)
    torch.testing.assert_close(descriptors[:, ::every], torch.tensor(stored["descriptors"]), atol=5e-4, rtol=2e-3)
    if stored["logits"]:
        assert model.classes == CLASSES
        torch.testing.assert_close(model(inputs(model)), torch.tensor(stored["logits"]), atol=1e-2, rtol=2e-3)


def test_an_index_of_the_default_recipe_gives_its_stored_matches():
    index = open_index(FOLDER / "index_default", Stages(), device="cpu")
    found = index.search([stripes(label, 50) for label in range(3)], top=3)
    expected = json.loads((FOLDER / "index_default.json").read_text())
    assert [[[path.as_posix(), pytest.approx(gap, abs=1e-3)] for path, gap in row] for row in found] == expected


def test_every_public_name_and_setting_is_still_there():
    for name, arguments in NAMES.items():
        found = recipe_settings(name.split()[1]) if " " in name else pkgutil.resolve_name(name)
        if arguments:
            now = list(found if isinstance(found, dict) else inspect.signature(found).parameters)
            assert [argument for argument in now if argument in arguments] == arguments, name
