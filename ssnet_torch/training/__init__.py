"""Training with Lightning. The names of ``ssnet_torch.evaluation``, and ``outputs_for``, are found here too."""

from ssnet_torch.evaluation import Result, Trial, choose_settings, classification_metrics, evaluate, results_table
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.training.datamodule import ImageDataModule
from ssnet_torch.training.module import ClassifierModule

__all__ = [
    "ClassifierModule",
    "ImageDataModule",
    "Result",
    "Trial",
    "choose_settings",
    "classification_metrics",
    "evaluate",
    "outputs_for",
    "results_table",
]
