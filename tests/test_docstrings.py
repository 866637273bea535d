"""Every public name has an example, which pytest runs as a doctest."""

import inspect

import pytest

import ssnet_torch
from ssnet_torch import data, estimators, functional, nn, plots, retrieval, training

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (ssnet_torch, data, estimators, functional, nn, plots, retrieval, training)
    for name in module.__all__
}
# These only hold what a function returns or raises.
RECORDS = (data.UnreadableImage, retrieval.Changes, retrieval.Match, training.Trial)


@pytest.mark.parametrize("name", sorted(name for name in PUBLIC if not inspect.ismodule(PUBLIC[name])))
def test_it_is_documented_with_an_example(name):
    summary, _, example = PUBLIC[name].__doc__.partition("Example:")
    assert summary.partition("\n")[0].endswith(".")
    assert ">>>" in example or PUBLIC[name] in RECORDS
