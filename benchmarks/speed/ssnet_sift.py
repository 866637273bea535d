"""The paper's recipe on dense SIFT, against Algorithm 1 as printed, which is lent our SLIC and SIFT."""

import torch
from skimage import data

from benchmarks.timing import Case
from ssnet_torch.functional.features.images import resize
from ssnet_torch.models.fitting.driver import fit
from ssnet_torch.models.registry import create_model
from tests.reference.algorithm1 import describe, fitted_values


def _agree(ours, theirs):
    # Ours leaves out posteriors under 1%.
    assert (ours.cpu().double() * theirs).sum(1).min() > 0.99


def cases(device):
    photos = [torch.from_numpy(photo()).permute(2, 0, 1) for photo in (data.astronaut, data.coffee, data.chelsea)]
    images = resize(photos, (240, 320)).to(device)
    model = fit(create_model("ssnet_sift_paper").to(device), [images], progress=False)
    fitted = fitted_values(model)

    def literal():
        return torch.stack([describe(model, fitted, image, ratio=0.8, lambda1=100, lambda2=10) for image in images[:2]])

    ours = torch.no_grad()(lambda: model(images[:2]))
    yield Case("ssnet_sift_paper, B=2 240x320", ours, {"literal, per region": literal}, _agree)
