import torch


def blobs(n, width, noise=1.5, classes=3):
    """Gaussian classes far from the origin. The centres depend only on the shape, so two calls share them."""
    labels = torch.arange(n) % classes
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(1)).double()
    return 5 + centres[labels] + noise * torch.randn(n, width).double(), labels
