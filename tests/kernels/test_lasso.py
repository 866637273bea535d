import torch

from ssnet_torch.kernels.lasso.op import lasso_forward


def test_opcheck(device):
    x, atoms = (torch.randn(count, 3, device=device, requires_grad=True) for count in (9, 5))
    torch.library.opcheck(lasso_forward, (x, atoms, 0.3))
