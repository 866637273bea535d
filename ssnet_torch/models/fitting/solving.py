"""Fit a model to a set of images without gradient steps, and run it over another."""

from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.data.cache import cached_features
from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.loading import image_loader, own_share
from ssnet_torch.models.fitting.driver import fit_head, fit_stages
from ssnet_torch.models.fitting.sampling import sample_positions
from ssnet_torch.models.heads.svm import check_size
from ssnet_torch.models.model import ImageModel
from ssnet_torch.models.registry import create_model
from ssnet_torch.runtime.devices import usable_device
from ssnet_torch.runtime.modes import seeded

# A stage's sample of rows is no better for coming from more images, and each stage costs a pass over them.
STAGE_IMAGES = 1000


def fit_to_images(
    model: nn.Module,
    images: ImageSet,
    *,
    batch_size: int = 16,
    num_workers: int | None = None,
    cache: str | bool = True,
    seed: int = 0,
    progress: bool = True,
) -> tuple[Tensor, Tensor] | None:
    """:func:`ssnet_torch.fit` through the feature cache. In a distributed run, every rank passes the whole set.

    Returns:
        If a head was solved, cross-validated logits of training images, and their labels.
    """
    if any(getattr(part, "solver", None) == "svm" for part in model.modules()):
        check_size(len(images))
    few = images.subset(sample_positions(len(images), STAGE_IMAGES, seed))
    sample, everything = (image_loader(own_share(part), batch_size, num_workers) for part in (few, images))
    with cached_features(model, cache):
        fit_stages(model, sample, seed=seed, progress=progress)
        return None if images.labels is None else fit_head(model, everything, progress=progress)


def solved_model(
    recipe: str,
    backbone: str | nn.Module | None,
    images: ImageSet,
    *,
    pretrained: bool,
    settings: dict[str, Any],
    device: str | torch.device | None = None,
    seed: int = 0,
    **options: Any,
) -> ImageModel:
    """A new model with the images' classes, if they have any, fitted by :func:`fit_to_images` with ``options``."""
    with seeded(seed):
        model = create_model(recipe, backbone, len(images.classes), pretrained, **settings)
    model.classes, model.multilabel = images.classes, images.multilabel
    fit_to_images(model.to(usable_device(device)), images, seed=seed, **options)
    return model
