import pytest
import torch

from ssnet_torch.functional.features import LocalFeatures, flatten_maps
from ssnet_torch.nn.assignment import HardAssignment
from ssnet_torch.nn.patch_color import PatchColor
from ssnet_torch.nn.pooled_codes import PooledCodes


def features(device):
    """Words 0, 0, 0 and 1, of which the last two are salient, and a row of padding."""
    nan = torch.nan
    fields = {
        "values": [[0.0], [0.0], [0.0], [1.0], [nan]],
        "xy": [[0.5, 0.5]] * 4 + [[nan, nan]],
        "mask": [True] * 4 + [False],
        "weight": [0.0, 0.3, 0.7, 1.0, nan],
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


def test_each_level_of_a_pyramid_has_the_same_length(device):
    pool = PooledCodes(HardAssignment(3, 5, random_start=True), spatial_levels=2).to(device)
    cells = pool(flatten_maps(torch.randn(1, 3, 6, 6, device=device))).view(5, 5)
    torch.testing.assert_close(cells.square().sum(1).cpu(), torch.tensor([1 / 2] + [1 / 8] * 4))


def test_patch_colours_by_hand(device):
    values = PatchColor(1, weight=2)(features(device)).values[0, :, 1:]
    assert values.tolist() == [[0, 0], [2, 1], [-2, 1], [0, -2], [0, 0]]
