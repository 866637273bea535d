import math

import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps
from ssnet_torch.nn.features.stages import CoordinateCoding, FoldAcross, Thinning


@pytest.fixture
def features(device):
    return LocalFeatures(
        values=torch.tensor([[[1.0], [2.0], [torch.nan]]], device=device),
        xy=torch.tensor([[[0.5, 1.0], [0.0, 0.25], [torch.nan, 0.0]]], device=device),
        mask=torch.tensor([[True, True, False]], device=device),
        angle=torch.tensor([[2 * math.pi - 1e-6, math.pi / 2, torch.nan]], device=device),
    )


@pytest.mark.parametrize("angle", [False, True])
def test_equals_a_hand_calculation(features, angle):
    layer = CoordinateCoding(1, 0.36, angle=angle)
    expected = torch.tensor([[[0.8, 0.3, 0.6, 0.3, 0.0], [1.6, 0.0, 0.15, 0.0, 0.3], [0.0] * 5]])
    assert_close(layer(features).values.cpu(), expected[..., : layer.out_features])


def test_errors_name_the_cause(features):
    with pytest.raises(ValueError, match="no angles"):
        CoordinateCoding(1, 0.5, angle=True)(features.replace(angle=None))
    with pytest.raises(ValueError, match="alpha"):
        CoordinateCoding(1, 1.5)(features)


def test_folding_by_hand(device):
    folded = FoldAcross()(flatten_maps(torch.ones(1, 3, 2, 2, device=device)))
    assert folded.xy.tolist() == [[[0.25, 0.25], [0.25, 0.25], [0.25, 0.75], [0.25, 0.75]]]


def test_thinning_keeps_the_fields_together(device):
    maps = torch.arange(1.0, 6, device=device).view(1, 1, 1, 5)
    kept = Thinning(2)(flatten_maps(maps, maps[:, 0] < 5))
    assert kept.values.flatten().tolist() == [1, 3, 0] and kept.mask.tolist() == [[True, True, False]]
    assert kept.xy[0, :2, 0].tolist() == [1 / 8, 5 / 8]
    with pytest.raises(ValueError, match="stride"):
        Thinning(0)
