import pytest
import torch
import torch.nn.functional as F
from sklearn.decomposition import DictionaryLearning

from ssnet_torch.nn.codebooks.dictionary import Dictionary
from tests.functional.codebooks.test_sparse_code import objective, scikit_learn_codes


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_reaches_scikit_learns_objective(device):
    rows = F.normalize(
        (torch.randn(300, 20) * (torch.rand(300, 20) < 0.2)) @ torch.randn(20, 10) + torch.randn(300, 10)
    )
    learner = DictionaryLearning(16, alpha=0.15, fit_algorithm="cd", max_iter=60, random_state=0)
    theirs = torch.from_numpy(learner.fit(rows.double().numpy()).components_)
    ours = Dictionary(10, 16).to(device).fit(rows.to(device)).atoms.detach().cpu()
    found, best = (
        objective(rows, atoms, scikit_learn_codes(rows, atoms, 0.15), 0.15).sum() for atoms in (ours, theirs)
    )
    assert found < 1.01 * best


@pytest.mark.parametrize("distinct", [1, 3])
def test_fewer_distinct_rows_than_atoms(device, distinct):
    rows = (torch.arange(100, device=device) % distinct)[:, None] * torch.ones(4, device=device)
    atoms = Dictionary(4, 8, iterations=5).to(device).fit(rows).atoms
    torch.testing.assert_close(atoms.norm(dim=1), torch.ones(8, device=device))


def test_the_seed_alone_fixes_the_result():
    rows = torch.randn(100, 4)
    first, again, other = (Dictionary(4, 8, iterations=3).fit(rows, seed).atoms for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_too_few_rows_is_an_error_with_both_numbers():
    with pytest.raises(ValueError, match="8 codewords from 5 rows"):
        Dictionary(4, 8).fit(torch.randn(5, 4))
