import pytest
import timm

from ssnet_torch import load, save
from ssnet_torch.retrieval.recipe_defaults import search_model
from tests.photos import BACKBONE


def test_averages_are_searched_unstandardised_unless_asked():
    for asked, expected in (({}, False), ({"standardize": True}, True)):
        assert search_model("gap_matched", BACKBONE, False, **asked).blueprint["settings"]["standardize"] is expected


@pytest.mark.parametrize(
    ("backbone", "settings", "expected"),
    [
        ("test_vit", {}, "first_order -1, salient_moments -1"),
        ("test_vit", {"layers": [1, 3], "saliency": False}, "first_order 3, moments 3"),
        (BACKBONE, {"layers": [-2, -1]}, "first_order -1, first_order -2, salient_moments -2, salient_moments -1"),
        (BACKBONE, {"layers": [-1], "part_weights": {"first_order": 0}}, "salient_moments -1, moments -1"),
    ],
)
def test_the_parts_suit_the_backbone_unless_they_are_given(backbone, settings, expected, tmp_path):
    save(search_model("salient", backbone, False, reduce_to=4, **settings), tmp_path / "model.ckpt")
    assert ", ".join(load(tmp_path / "model.ckpt").last_stage.kept_widths) == expected


def test_the_default_backbone_adds_two_early_class_tokens(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *args, **given: create(*args, **given, embed_dim=12))
    kept = search_model("salient", None, False).last_stage.kept_widths
    assert ", ".join(kept) == "first_order -1, first_order -5, first_order -9, salient_moments -1"
