import torch

from ssnet_torch.nn.weighted_branches import WeightedBranches


def test_lengths_follow_the_weights(device):
    narrow, wide = torch.nn.Identity(), torch.nn.Identity()
    narrow.out_features, wide.out_features = 1, 2
    inputs = [torch.tensor([row], device=device) for row in ([1.0], [0.6, -0.8])]
    joined = WeightedBranches([(narrow, 3), (wide, 4)])(inputs)
    torch.testing.assert_close(joined.cpu(), torch.tensor([[0.6, 0.48, -0.64]]))
