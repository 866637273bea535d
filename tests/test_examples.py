"""Every exported function and layer shows how it is used. The examples themselves run as doctests."""

import doctest

import pytest

from ssnet_torch import functional, nn


@pytest.mark.parametrize("package", [functional, nn], ids=["functional", "nn"])
def test_every_exported_name_has_an_example(package):
    parse = doctest.DocTestParser().get_examples
    assert not [name for name in package.__all__ if not parse(getattr(package, name).__doc__ or "")]
