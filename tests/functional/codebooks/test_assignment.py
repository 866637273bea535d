import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.codebooks.assignment import nearest_codewords


@pytest.mark.parametrize(("size", "width", "count"), [(1, 1, 1), (7, 3, 7), (65, 130, 1), (200, 17, 5)])
def test_equals_sorted_distances(device, size, width, count):
    x, codebook = 1e3 + torch.randn(width, 101).T, 1e3 + torch.randn(size, width)
    distances = (x.double()[:, None] - codebook.double()).norm(dim=2)
    found = nearest_codewords(x.to(device), codebook.to(device), count).cpu()
    assert_close(distances.gather(1, found), distances.sort(1).values[:, :count], atol=1e-5, rtol=0)


def test_ties_and_nan_give_distinct_indices_in_range(device):
    x = torch.tensor([[0.0, 0.0], [torch.nan, 1.0], [torch.inf, -torch.inf]], device=device)
    for row in nearest_codewords(x, torch.zeros(5, 2, device=device), 3).tolist():
        assert len(set(row) & set(range(5))) == 3
