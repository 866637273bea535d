import pytest
import torch

from benchmarks.__main__ import COLUMNS, row
from benchmarks.speed import commands, layers, recipes
from benchmarks.timing import Case, Timing, measure
from ssnet_torch import list_recipes, nn
from ssnet_torch.cli import COMMANDS

CPU = torch.device("cpu")
NOT_LAYERS = {"Encoder", "Fittable", "LocalFeatures"}


@pytest.mark.parametrize(
    ("topic", "wanted"),
    [
        (layers, set(nn.__all__) - NOT_LAYERS),
        (recipes, set(list_recipes())),
        (commands, {f"ssnet {command}" for command in COMMANDS}),
    ],
)
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_public_name_has_a_row(topic, wanted, kind):
    assert not wanted - {case.name.partition(",")[0] for case in topic.cases(torch.device(kind))}


def test_a_line_leads_with_the_fastest_alternative():
    case = Case("Work", int, {"slow": int, "quick": int}, note="a note", forward=int)
    seconds = {"ours": 0.004, "forward": 0.001, "slow": 0.2, "quick": 0.01}
    cells = row(case, {name: Timing(1.5, time, int(time * 1e9)) for name, time in seconds.items()})
    assert cells == ["Work", "4.0 (forward 1.00)", "1.5", "4", "quick", "10", "**2.5x**", "50x slow; a note"]
    assert len(row(Case("Alone", int), {"ours": Timing(1, 1, 1)})) == len(cells) == len(COLUMNS)


def test_an_alternative_that_disagrees_is_refused():
    with pytest.raises(AssertionError, match="not close"):
        measure(Case("Work", lambda: 1.0, {"wrong": lambda: 2.0}), CPU)
