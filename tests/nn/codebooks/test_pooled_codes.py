import pytest
import torch

from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps
from ssnet_torch.nn.codebooks.assignment import HardAssignment
from ssnet_torch.nn.codebooks.pooled_codes import PooledCodes
from ssnet_torch.nn.codebooks.vlad import VLAD
from ssnet_torch.nn.features.stages import PatchColor


def features(device):
    """Words 0, 0, 0 and 1, of which the last two are salient, and a row of padding."""
    nan = torch.nan
    fields = {
        "values": [[0.0], [0.0], [0.0], [1.0], [nan]],
        "xy": [[0.5, 0.5]] * 4 + [[nan, nan]],
        "mask": [True] * 4 + [False],
        "weight": [0.0, 0.0, 0.8, 1.0, nan],
        "color": [[0.4, 0.4, 0.4], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [nan] * 3],
    }
    return LocalFeatures(**{name: torch.tensor([value], device=device) for name, value in fields.items()})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"norm": "histogram"}, [3 / 8, 1 / 8, 1 / 4, 1 / 4]),
        ({"norm": "histogram", "reduce": "max"}, [1 / 4] * 4),
        ({"norm": "histogram", "salient": 0.25}, [0.6, 0.2, 0.1, 0.1]),
        ({"norm": "whole"}, [value / 18**0.5 for value in (3, 1, 2, 2)]),
        ({"norm": "levels"}, [3 / 20**0.5, 1 / 20**0.5, 1 / 2, 1 / 2]),
        ({"norm": "levels", "alpha": 0.5}, [(3 / 8) ** 0.5, (1 / 8) ** 0.5, 1 / 2, 1 / 2]),
    ],
    ids=str,
)
def test_the_image_and_its_salient_part_by_hand(settings, expected, device):
    words = HardAssignment(1, 2, random_start=True)
    words.codebook.centers.copy_(torch.tensor([[0.0], [1.0]]))
    pool = PooledCodes(words, **{"salient": 1} | settings).to(device)
    torch.testing.assert_close(pool(features(device)).cpu(), torch.tensor([expected]))
    nothing = features(device).replace(mask=torch.zeros(1, 5, dtype=torch.bool, device=device))
    assert pool(nothing).tolist() == [[0] * pool.out_features]


def test_salient_features_count_as_their_squares(device):
    words = HardAssignment(1, 2, random_start=True)
    words.codebook.centers.copy_(torch.tensor([[0.0], [1.0]]))
    weight = torch.tensor([[0.3, 0.4, 0.0, 1.0, torch.nan]], device=device)
    pooled = PooledCodes(words, norm="histogram", salient=1).to(device)(features(device).replace(weight=weight))
    torch.testing.assert_close(2 * pooled[0, 2:].cpu(), torch.tensor([0.25, 1]) / 1.25)


def test_bands_by_hand(device):
    words = HardAssignment(1, 2, random_start=True)
    words.codebook.centers.copy_(torch.tensor([[0.0], [1.0]]))
    maps = torch.tensor([[[[0.0, 0], [0, 1], [1, 1]]]], device=device)
    pool = PooledCodes(words, norm="histogram", bands=3).to(device)
    assert pool.out_features == 8
    torch.testing.assert_close(8 * pool(flatten_maps(maps)).cpu(), torch.tensor([[1.0, 1, 2, 0, 1, 1, 0, 2]]))


@pytest.mark.parametrize(("intra", "lengths"), [(0, (1, 4)), (0.5, (1, 2)), (1, (1, 1))])
def test_intra_normalisation_by_hand(intra, lengths, device):
    """The residuals from the two codewords that are used have lengths of 5 and 20."""
    words = VLAD(2, 3, random_start=True)
    words.codebook.centers.data.copy_(torch.tensor([[0.0, 0], [100, 0], [0, 500]]))
    maps = torch.tensor([[[[3.0, 100]], [[4, -20]]]], device=device, requires_grad=True)
    pooled = PooledCodes(words, intra=intra).to(device)(flatten_maps(maps))
    expected = torch.tensor([[0.6 * lengths[0], 0.8 * lengths[0], 0, -lengths[1], 0, 0]])
    torch.testing.assert_close(pooled.cpu(), expected / expected.norm())
    assert torch.autograd.grad(pooled.sum(), maps)[0].isfinite().all()


@pytest.mark.parametrize("settings", [{"intra": 0.5}, {"bands": 0}, {"norm": "other"}], ids=str)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        PooledCodes(HardAssignment(1, 2), **settings)


def test_each_level_of_a_pyramid_has_the_same_length(device):
    pool = PooledCodes(HardAssignment(3, 5, random_start=True), spatial_levels=2).to(device)
    cells = pool(flatten_maps(torch.randn(1, 3, 6, 6, device=device))).view(5, 5)
    torch.testing.assert_close(cells.square().sum(1).cpu(), torch.tensor([1 / 2] + [1 / 8] * 4))


def test_patch_colours_by_hand(device):
    values = PatchColor(1, weight=2)(features(device)).values[0, :, 1:]
    assert values.tolist() == [[0, 0], [2, 1], [-2, 1], [0, -2], [0, 0]]
