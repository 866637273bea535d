"""Small modules, data and trainers for the tests of training."""

import pytorch_lightning as pl
import timm

from ssnet_torch.data import ImageSet
from ssnet_torch.training import ClassifierModule
from tests.photos import BACKBONE, labelled


def trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(**{"devices": 1} | quiet | options)


def gap(**options):
    return ClassifierModule("gap", BACKBONE, {"scales": [48]}, pretrained=False, **options)


def network():
    model = timm.create_model(BACKBONE, num_classes=3)
    model.pretrained_cfg["input_size"] = (3, 48, 48)
    return model


def named(names, count=4, first=0, only=(0, 1, 2)):
    """``count`` images of each of the classes ``only``, under other names."""
    images, labels = labelled(count, first)
    kept = [i for i, label in enumerate(labels) if label in only]
    return ImageSet.from_paths([images[i] for i in kept], [names[labels[i]] for i in kept])
