import pytest
import torch

from benchmarks import limits
from benchmarks.__main__ import COLUMNS, SHORTFALL_COLUMNS, row, shortfall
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


def test_a_missed_goal_gets_a_profile_and_a_bound(monkeypatch):
    monkeypatch.setattr(limits, "multiply_rate", lambda *_: 1000.0)
    a, b = torch.ones(2, 5), torch.ones(5, 10)
    case = Case("Work", lambda: (a @ b).relu(), {"peer": int, "plain": int}, goals={"peer": 5})
    timings = {name: Timing(0, seconds, 0) for name, seconds in {"ours": 1.0, "peer": 4.0, "plain": 2.5}.items()}
    cells = dict(zip(SHORTFALL_COLUMNS, shortfall(case, timings, CPU), strict=True))
    # A hundred multiply-adds take a tenth of a second.
    assert [cells[name] for name in SHORTFALL_COLUMNS[1:6]] == ["peer", "4.0x", "5.0x", "40x", "2"]
    assert "%" in cells["Profile"]
    assert shortfall(case, timings | {"peer": Timing(0, 5.0, 0)}, CPU) is None


def test_the_bound_reads_each_byte_of_the_input_once(monkeypatch):
    monkeypatch.setattr(limits, "reading_time", lambda size, _: size)
    x = torch.ones(100)
    seconds, _ = limits.least_time(lambda: x[:40].sum() + x[30:70].sum() + x[35:50].sum(), CPU)
    assert seconds == 4 * (70 + 1)
