import torch

from ssnet_torch.kernels.dense_sift.op import upright_sift


def test_opcheck():
    images = torch.rand(2, 21, 30, 3).permute(0, 3, 1, 2)
    torch.library.opcheck(upright_sift, (images, torch.rand(3, 3), torch.rand(2, 16), 4, 6, True, 1e-4))
