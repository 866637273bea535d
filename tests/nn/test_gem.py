import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssnet_torch.nn import GeMPool


@pytest.mark.parametrize("scale", [1.0, 1e12])
def test_the_exponent_leads_from_the_average_to_the_maximum(scale, device):
    x = torch.rand(2, 5, 3, 4, device=device) + 0.1
    assert_close(GeMPool(5, 1).to(device)(scale * x), F.normalize(x.mean((2, 3))))
    assert_close(GeMPool(5, 1000).to(device)(scale * x), F.normalize(x.amax((2, 3))), atol=1e-3, rtol=0)


def test_a_bad_exponent_is_named():
    with pytest.raises(ValueError, match="needs p above"):
        GeMPool(5, 0)
