import pytest
import torch

from ssnet_torch.functional.core.local_features import flatten_maps
from ssnet_torch.nn.features.stages import FoldAcross, Thinning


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
