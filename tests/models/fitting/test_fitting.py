import copy

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA as ReferencePCA
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ssnet_torch import fit
from ssnet_torch.models.fitting.sampling import RowSample
from ssnet_torch.nn import PCA, SecondOrderPool
from ssnet_torch.nn.containers import Chain
from ssnet_torch.nn.parts import Branches


class Backwards(nn.Module):
    """Its stages are declared in the opposite order to that in which they run."""

    def __init__(self):
        super().__init__()
        self.second, self.first = PCA(4, 2), PCA(6, 4)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def test_stages_are_fitted_in_the_order_that_they_run():
    x = torch.randn(20, 10, 6) * torch.arange(1, 7) / 4
    model = fit(Backwards(), x.split(3))
    hidden = np.tanh(ReferencePCA(4).fit_transform(x.flatten(0, 1).numpy()))
    np.testing.assert_allclose(model(x).flatten(0, 1).detach(), ReferencePCA(2).fit_transform(hidden), atol=1e-3)


def test_parallel_branches_share_their_passes_and_get_the_rows_that_they_would_alone():
    def stage(*widths):
        return PCA(*widths, max_samples=50)

    branches = Branches([Chain(stage(6, 4), nn.Tanh(), stage(4, 2)), Chain(nn.Tanh(), stage(6, 3), stage(3, 2))])
    alone, batches, seen = copy.deepcopy(branches), torch.randn(20, 10, 6).split(4), []
    model = nn.Sequential(nn.Identity(), branches)
    model[0].register_forward_hook(lambda _, inputs, output: seen.append(output))
    fit(model, batches)
    assert sum(batch is batches[-1] for batch in seen) == 2
    for together, branch in zip(branches, alone, strict=True):
        torch.testing.assert_close(together.state_dict(), fit(branch, batches).state_dict(), rtol=0, atol=0)


def sample_of(x, mask, batch_size, seed=0):
    sample = RowSample(200, seed)
    for rows, counted in zip(x.split(batch_size), mask.split(batch_size), strict=True):
        sample.add(rows, counted)
    return sample.rows()


def test_the_sample_covers_a_sorted_stream_whatever_the_batch_size():
    mask = torch.rand(100, 50) < 0.7
    x = torch.where(mask, torch.arange(5000.0).view(100, 50), torch.nan)[..., None]
    rows = sample_of(x, mask, 7)
    assert rows.unique().numel() == 200
    assert rows.histc(5, 0, 5000).min() > 25
    assert torch.equal(rows, sample_of(x, mask, 32))
    assert not torch.equal(rows, sample_of(x, mask, 7, seed=1))


def test_a_plain_linear_head_is_solved_and_modes_are_kept():
    labels = torch.arange(40) % 2
    maps = torch.randn(40, 6, 5, 5)
    maps[:, 1] = maps[:, 0] * (2 * labels - 1)[:, None, None]  # The classes differ in one correlation only.
    norm, pool = nn.BatchNorm2d(6), SecondOrderPool(6, reduce_to=4)
    model = nn.Sequential(norm, pool, nn.Linear(pool.out_features, 2))
    fit(model, DataLoader(TensorDataset(maps[:30], labels[:30]), batch_size=2))
    assert model.training
    assert norm.num_batches_tracked == 0
    assert torch.equal(model.eval()(maps[30:]).argmax(1), labels[30:])


def test_a_linear_layer_that_is_not_the_output_is_left_alone():
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    before = model[0].weight.clone()
    fit(model, [(torch.randn(6, 3), torch.arange(6) % 2)])
    assert torch.equal(model[0].weight, before)


def test_a_fitted_stage_is_fitted_again_only_on_request():
    stage = fit(PCA(3, 2), DataLoader(TensorDataset(torch.randn(9, 5, 3)), batch_size=4))
    shifted = [torch.randn(4, 5, 3) + 10]
    assert fit(stage, shifted).mean.abs().max() < 1
    assert fit(stage, shifted, refit=True).mean.min() > 9


@pytest.mark.parametrize(
    ("batches", "message"), [(iter([]), "not a generator"), ([], "empty"), (torch.zeros(2, 3), "not one tensor")]
)
def test_unusable_batches_are_named(batches, message):
    with pytest.raises(ValueError, match=message):
        fit(PCA(3, 2), batches)


def test_a_pool_is_fitted_to_the_cells_that_a_mask_keeps():
    maps, mask = torch.randn(2, 8, 4, 6), torch.arange(6).expand(2, 4, 6) < 4
    pool = SecondOrderPool(8, 3)
    masked = fit(copy.deepcopy(pool), [(maps.masked_fill(~mask[:, None], 100), mask)], progress=False)
    cropped = fit(pool, [maps[..., :4]], progress=False)
    torch.testing.assert_close(masked(maps), cropped(maps), rtol=0, atol=1e-4)
