"""Fit a model to a set of images without gradient steps."""

from torch import Tensor, nn

from ssnet_torch.data.cache import cached_features
from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.loading import at_most, image_loader, own_share
from ssnet_torch.models.fitting import fit_head, fit_stages
from ssnet_torch.models.svm import check_size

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
    sample, everything = (
        image_loader(own_share(part), batch_size, num_workers) for part in (at_most(images, STAGE_IMAGES, seed), images)
    )
    with cached_features(model, cache):
        fit_stages(model, sample, seed=seed, progress=progress)
        return None if images.labels is None else fit_head(model, everything, progress=progress)
