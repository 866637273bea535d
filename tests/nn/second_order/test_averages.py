import pytest
import torch
from sklearn import decomposition
from sklearn.preprocessing import StandardScaler, normalize
from torch.testing import assert_close

from ssnet_torch import fit
from ssnet_torch.functional import flatten_maps
from ssnet_torch.nn import PCA, Averages, WholeImage
from ssnet_torch.nn.parts import Branches


def layers(count):
    maps = [torch.rand(count, 5, 4, 4, dtype=torch.float64), 100 * torch.rand(count, 3, 2, 2, dtype=torch.float64)]
    return maps, [flatten_maps(part) for part in maps]


def standardized(maps):
    parts = [normalize(StandardScaler().fit_transform(part.mean((2, 3)).sqrt())) for part in maps]
    return torch.cat([torch.tensor(part) for part in parts], dim=1) / 2**0.5


def test_each_layer_is_standardised_as_by_scikit_learn():
    maps, features = layers(40)
    assert_close(fit(Averages([5, 3]).double(), [features])(features), standardized(maps))


def test_the_whole_image_gives_a_polynomial_kernel_of_the_averages():
    maps, features = layers(40)
    x, descriptors = standardized(maps), fit(WholeImage([5, 3], reduce_to=8).double(), [features])(features)
    assert_close(descriptors @ descriptors.T, (x @ x.T + (x @ x.T) ** 2) / 2)


@pytest.mark.parametrize("count", [1, 2])
def test_a_few_images_still_get_unit_descriptors(count):
    features = layers(count)[1]
    assert_close(fit(WholeImage([5, 3]), [features])(features).norm(dim=1).float(), torch.ones(count))


def test_copies_of_one_image_keep_its_plain_average():
    maps = torch.rand(1, 5, 4, 4).expand(30, -1, -1, -1)
    pool = fit(Averages([5]), [[flatten_maps(maps)]])
    assert_close(pool([flatten_maps(maps)]), torch.tensor(normalize(maps.mean((2, 3)).sqrt())).float())


def test_other_widths_are_refused():
    with pytest.raises(ValueError, match=r"widths \[3, 5\], got \[5, 3\]"):
        Averages([3, 5])(layers(2)[1])


def test_standardised_pca_ignores_a_huge_channel():
    rows = torch.randn(200, 6, dtype=torch.float64) @ torch.randn(6, 6, dtype=torch.float64)
    rows = (rows / rows.std(0) + 3) * torch.tensor([1000, 1, 1, 1, 1, 1])
    expected = decomposition.PCA(3).fit_transform(StandardScaler().fit_transform(rows))
    assert_close(PCA(6, 3, standardize=True).double().fit(rows)(rows).abs(), torch.tensor(expected).abs())


def test_branches_have_the_lengths_of_their_weights():
    same = torch.nn.Identity()
    same.out_features = 2
    assert_close(
        Branches([same, same], [3, 4])(torch.tensor([[0.6, -0.8]])), torch.tensor([[0.36, -0.48, 0.48, -0.64]])
    )
