import pytest
import torch
import torch.nn.functional as F

from ssnet_torch.kernels.lasso import backward_in_torch, lasso, lasso_by_admm
from tests.functional.codebooks.test_sparse_code import objective, scikit_learn_codes


@pytest.mark.parametrize(("size", "width", "alpha", "shift"), [(5, 20, 0.05, 0), (70, 6, 0.01, 0), (150, 17, 0.15, 2)])
def test_the_iteration_for_other_devices_reaches_scikit_learns_objective(device, size, width, alpha, shift):
    x, atoms = F.normalize(torch.randn(30, width) + shift), F.normalize(torch.randn(size, width) + shift)
    values, index = lasso_by_admm(x.to(device), atoms.to(device), alpha)
    codes = torch.zeros(30, size).scatter_add(1, index.cpu(), values.cpu())
    best = objective(x, atoms, scikit_learn_codes(x, atoms, alpha), alpha)
    assert objective(x, atoms, codes, alpha).sum() < 1.01 * best.sum()


def test_the_iteration_solves_rows_of_very_different_lengths_together(device):
    lengths = torch.tensor([0.0, 0.1, 1, 10, 100]).repeat_interleave(10)[:, None]
    x, atoms = lengths * F.normalize(torch.randn(50, 17)), F.normalize(torch.randn(150, 17))
    values, index = lasso_by_admm(x.to(device), atoms.to(device), 0.15)
    codes = torch.zeros(50, 150).scatter_add(1, index.cpu(), values.cpu())
    best = objective(x, atoms, scikit_learn_codes(x, atoms, 0.15), 0.15)
    assert (objective(x, atoms, codes, 0.15).view(5, 10).sum(1) <= 1.02 * best.view(5, 10).sum(1)).all()


@pytest.mark.parametrize(("size", "width"), [(5, 20), (70, 6), (150, 17)])
def test_the_backward_for_other_devices_agrees_with_the_cpus(device, size, width):
    """The contract's gradcheck vouches for the CPU's."""
    x, atoms = (F.normalize(torch.randn(count, width).double()).requires_grad_() for count in (30, size))
    values, index = lasso(x, atoms, 0.05)
    grad = torch.randn_like(values)
    found = backward_in_torch(*(part.detach().to(device) for part in (grad, x, atoms, values, index)))
    torch.testing.assert_close(found, torch.autograd.grad(values, (x, atoms), grad), check_device=False)


def test_opcheck(device):
    x, atoms = (torch.randn(count, 3, device=device, requires_grad=True) for count in (9, 5))
    torch.library.opcheck(lasso, (x, atoms, 0.3))
