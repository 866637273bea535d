import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from ssnet_torch.kernels.within import maybe_within


@pytest.mark.parametrize("seed", range(10))
def test_keeps_every_row_within_a_radius_and_none_well_outside(seed):
    rng = np.random.default_rng(seed)
    count, size, width = (int(rng.integers(1, high)) for high in (150, 500, [8, 100][seed % 2]))
    queries, rows = 50 + torch.randn(count, width), 50 + torch.randn(size, width)
    distances = cdist(queries.double(), rows.double())
    # Each radius just reaches its query's nearest row.
    radii = distances.min(1, keepdims=True)
    kept = maybe_within(queries, torch.tensor(radii[:, 0]).float(), rows, 3e-6).numpy()
    assert kept[distances.argmin(1)].all()
    assert not kept[(distances**2 > radii**2 + 0.01).all(0)].any()


@pytest.mark.parametrize("width", [3, 20, 64])
def test_keeps_the_rows_that_hold_nan_or_inf(width):
    rows = torch.full((4, width), 100.0)
    rows[1:, -1] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert maybe_within(torch.randn(20, width), torch.ones(20), rows, 1e-6).tolist() == [False, True, True, True]
