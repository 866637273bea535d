"""Inputs for the timings that need no data set."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.data import ImageSet
from ssnet_torch.functional.core.normalize import l2_normalize

# That of the default recipe's descriptors, and Food-101's number of classes.
WIDTH, CLASSES = 35_986, 101


def photos(count: int, height: int, width: int) -> Tensor:
    """``(B, 3, H, W)`` uint8 noise with detail at every scale, so that it segments and compresses as photos do."""
    layers = [torch.randn(count, 3, 2 + height // cell, 2 + width // cell) * cell**0.4 for cell in (2, 8, 32, 128)]
    pixels = sum(F.interpolate(layer, (height, width), mode="bilinear") for layer in layers)
    return (128 + 8 * pixels).clamp(0, 255).byte()


class MadeUpDescriptors(nn.Module):
    """A stage that costs next to nothing: it gives the images of :func:`tokens` noisy descriptors of their class.

    The variances fall as a power law and the classes overlap, so the head has an ill-conditioned problem to solve.
    """

    out_features = WIDTH

    def __init__(self) -> None:
        super().__init__()
        spread = torch.arange(1, WIDTH + 1) ** -0.5
        self.spread = nn.Buffer(spread)
        self.centres = nn.Buffer(spread + 1.2 * spread**2 * torch.randn(CLASSES, WIDTH))
        self.noise = nn.Buffer(torch.randn(2**24 + WIDTH))

    def forward(self, images: list[Tensor]) -> Tensor:
        (low, label), (middle, _), (high, _) = torch.stack(images)[:, :, 0].long().permute(1, 2, 0)
        # Windows of one long sequence are as good as independent draws, and far quicker.
        noise = torch.stack([self.noise[at : at + WIDTH] for at in (low + 2**8 * middle + 2**16 * high).tolist()])
        return l2_normalize(torch.addcmul(self.centres[label], noise, self.spread))


def tokens(count: int) -> ImageSet:
    """Images of two pixels, a random one and one that holds the label. They are sorted by class, as folders are."""
    labels = torch.arange(count) * CLASSES // count
    images = torch.randint(256, (count, 3, 1, 2), dtype=torch.uint8)
    images[..., 1] = labels[:, None, None]
    return ImageSet.from_paths(images, labels)
