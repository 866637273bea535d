"""Fit on two forked ranks, as a notebook does, and print what comes back. Run by test_ddp.py with the data folder."""

import json
import sys

import torch

from ssnet_torch import create_model
from ssnet_torch.training import ClassifierModule, ImageDataModule
from tests.photos import BACKBONE, labelled
from tests.training.runs import trainer

if __name__ == "__main__":
    torch.set_num_threads(1)
    settings = {"scales": [64], "reduce_to": 8}
    given = create_model(backbone=BACKBONE, num_classes=3, pretrained=False, **settings)
    modules = [ClassifierModule(None, BACKBONE, settings, pretrained=False), ClassifierModule(given, finetune=False)]
    for module in modules:
        trainer(accelerator="cpu", devices=2, strategy="ddp_notebook").fit(module, ImageDataModule(sys.argv[1]))
    print(json.dumps([[m.model.classes, m.eval()(labelled(2, first=70)[0]).argmax(1).tolist()] for m in modules]))
