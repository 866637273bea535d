import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.nn.second_order.descriptors import Sketch


def test_each_entry_goes_to_one_of_nearly_equal_buckets(device):
    matrix = Sketch(23, 5).to(device)(torch.eye(23, device=device))
    assert matrix.unique().tolist() == [-1, 0, 1]
    assert matrix.abs().sum(1).tolist() == [1] * 23
    assert matrix.abs().sum(0).tolist() == [5, 5, 5, 4, 4]


def test_dot_products_survive_the_papers_reduction(device):
    x = torch.nn.functional.normalize(torch.rand(4, 500_500, device=device) ** 3)
    narrow = Sketch(500_500, 100_000).to(device)(x)
    assert_close(narrow @ narrow.T, x @ x.T, rtol=0, atol=5 / 100_000**0.5)


def test_the_seed_decides_and_a_checkpoint_overrides_it():
    x = torch.randn(2, 50)
    first, other = Sketch(50, 7, seed=1), Sketch(50, 7, seed=2)
    assert torch.equal(first(x), Sketch(50, 7, seed=1)(x))
    assert not torch.equal(first(x), other(x))
    other.load_state_dict(first.state_dict())
    assert torch.equal(first(x), other.bfloat16()(x))


def test_wrong_widths_are_named():
    with pytest.raises(ValueError, match="full width, 5; got 6"):
        Sketch(5, 6)
    with pytest.raises(ValueError, match=r"\(B, 5\)"):
        Sketch(5, 2)(torch.ones(1, 6))
