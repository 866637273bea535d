import re
from pathlib import Path

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import timing
from benchmarks.timing import Case, measure

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN", 0)


def test_a_line_leads_with_the_fastest_alternative():
    case, seconds = Case("Work", int, {"slow": int, "quick": int}), {"ours": 0.004, "slow": 0.2, "quick": 0.01}
    assert command.line("row", case, seconds) == "| `row` | Work | 4.0 | 2.5x quick; 50x slow |"


def test_an_alternative_that_disagrees_is_refused():
    with pytest.raises(AssertionError, match="not close"):
        measure(Case("Work", lambda: 1.0, {"wrong": lambda: 2.0}), CPU)


def test_the_warm_up_does_not_count_and_repeats_multiply_the_alternative(monkeypatch):
    clock = iter([100, 100, 1, 2])
    monkeypatch.setattr(timing, "timed", lambda work, _: (work(), next(clock)))
    assert measure(Case("Work", int, {"other": int}, rounds=1, repeats=10), CPU) == {"ours": 1, "other": 20}


def test_rows_are_chosen_by_name_and_those_out_of_time_are_named(capsys):
    command.main(["log-small", "--device", "cpu"])
    assert re.findall(r"^\| `(.*?)`", capsys.readouterr().out, flags=re.MULTILINE) == ["log-small"]
    command.main(["fit", "max", "--device", "cpu", "--minutes", "-1"])
    assert "python -m benchmarks fit max" in capsys.readouterr().out


def test_the_docs_name_only_rows_that_exist():
    pages = "".join(page.read_text("utf-8") for page in Path(__file__).parents[1].glob("docs/*.md"))
    named = {row for words in re.findall(r"python -m benchmarks ([a-z][\w -]*)", pages) for row in words.split()}
    assert named and named <= set(command.ROWS)
