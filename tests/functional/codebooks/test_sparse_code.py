import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Lasso
from torch.testing import assert_close

from ssnet_torch.functional.codebooks.sparse_code import sparse_code


def objective(x, atoms, codes, alpha):
    x, atoms, codes = x.double(), atoms.double(), codes.double()
    return 0.5 * (x - codes @ atoms).square().sum(1) + alpha * codes.abs().sum(1)


def scikit_learn_codes(x, atoms, alpha):
    solver = Lasso(alpha / x.shape[1], fit_intercept=False, tol=1e-8, max_iter=200_000)
    return torch.from_numpy(solver.fit(atoms.double().T.numpy(), x.double().T.numpy()).coef_).view(len(x), -1)


@pytest.mark.parametrize(
    ("size", "width", "alpha", "shift"),
    [(1, 1, 0.1, 0), (5, 20, 0.05, 0), (70, 6, 0.01, 0), (24, 12, 1e-3, 1), (150, 17, 0.15, 2)],
)
def test_reaches_scikit_learns_objective(device, size, width, alpha, shift):
    x, atoms = F.normalize(torch.randn(30, width) + shift), F.normalize(torch.randn(size, width) + shift)
    found = sparse_code(x[None].to(device), atoms.to(device), alpha)[0].cpu()
    best = objective(x, atoms, scikit_learn_codes(x, atoms, alpha), alpha)
    assert_close(objective(x, atoms, found, alpha), best, atol=0, rtol=1e-4)


def test_repeated_opposite_and_zero_atoms(device):
    x, atoms = torch.randn(30, 5), F.normalize(torch.randn(8, 5))
    padded = torch.cat([atoms, atoms, -atoms, 0 * atoms])
    rows = x[None].to(device).requires_grad_()
    found = sparse_code(rows, padded.to(device), 0.1)[0]
    best = objective(x, atoms, scikit_learn_codes(x, atoms, 0.1), 0.1)
    assert objective(x, padded, found.cpu(), 0.1).sum() < best.sum() * 1.0001
    assert torch.autograd.grad(found.sum(), rows)[0].isfinite().all()
