"""Novelty for a fine-tuned model, whose cross-validated one no longer fits its logits."""

from pathlib import Path

import torch

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.models.checkpoints import load, read_checkpoint
from ssnet_torch.models.heads.novelty import Novelty
from ssnet_torch.models.heads.solve import Solved
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.training.checkpointing import SafeCheckpointIO

_MAX_IMAGES = 1000


def refit_novelty(path: Path, held_out: ImageSet, device: torch.device) -> None:
    """If training has left a checkpoint without a novelty, give it one from images that it was not trained on."""
    model = load(path).to(device)
    if model.novelty is not None:
        return
    images = held_out.subset(range(0, len(held_out), -(-len(held_out) // _MAX_IMAGES)))
    descriptors = outputs_for(model, images, model.describe)
    with torch.no_grad():
        logits = model.head(descriptors.to(device)).cpu()
    # One label for all, since Novelty leaves out an image with no classmate, and here each had some in training.
    labels = torch.zeros(logits.shape if model.multilabel else len(logits), dtype=torch.int64)
    novelty = Novelty(model.head.bias.cpu()).fit(
        descriptors, labels, Solved(logits, labels, torch.arange(len(logits)), None)
    )
    if novelty.is_fitted:
        checkpoint = read_checkpoint(path)
        checkpoint["state_dict"].update(novelty.state_dict(prefix="model.novelty."))
        SafeCheckpointIO().save_checkpoint(checkpoint, path)
