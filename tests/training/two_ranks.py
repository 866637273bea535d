"""What each of two real processes does for test_ddp.py. Run by torchrun, with the data and output folders."""

import signal
import sys
from pathlib import Path
from unittest import mock

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint

from ssnet_torch import fit
from ssnet_torch.cli import main
from ssnet_torch.data import open_data
from ssnet_torch.nn import FisherPool
from ssnet_torch.training import ClassifierModule, ImageDataModule
from tests.photos import BACKBONE, SMALL

CONTROLS = {"optimizer": torch.optim.SGD, "class_weights": [1, 2, 3], "head_dropout": 0.1, "layer_decay": 0.8}


class Signal(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == 1:
            signal.raise_signal(signal.SIGTERM)


def train(root, out, devices, finetune, resume=None, controls=False):
    torch.manual_seed(0)
    options = {"pretrained": False, "finetune": finetune, "freeze_epochs": 1, "lr": 1e-3}
    module = ClassifierModule("ssnet", BACKBONE, SMALL, **options)
    if controls:
        module = ClassifierModule(None, BACKBONE, {"scales": [64], "reduce_to": 8}, **options, **CONTROLS)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(out, "{epoch}", save_top_k=-1)],
    )
    data = ImageDataModule(root, batch_size=4, mixup=0.2 * controls, cutmix=1.0 * controls)
    trainer.fit(module, data, ckpt_path=resume)
    scores = trainer.test(module, data, verbose=False)[0]
    return {"state": module.state_dict(), "scores": scores}


if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:])
    results = {
        "frozen": train(root, out / "frozen", 2, finetune=False),
        "whole": train(root, out / "whole", 2, finetune=True),
        "controls": train(root, out / "controls", 2, finetune=True, controls=True),
        "resumed": train(root, out / "resumed", 2, finetune=True, resume=out / "whole" / "epoch=1.ckpt"),
    }
    rank = dist.get_rank()
    torch.manual_seed(rank)
    for name, count in (("uneven", 1 + 2 * rank), ("one_empty", 2 * rank)):
        results[name] = {"state": fit(FisherPool(6, 4, 3), [torch.rand(2, 6, 5, 5) for _ in range(count)]).state_dict()}
    try:
        fit(FisherPool(6, 4, 3), [torch.rand(2, 6, 5, 5), torch.rand(2, 6 + rank, 5, 5)])
    except ValueError as error:
        results["error"] = str(error)
    options = ["--model.backbone", BACKBONE, "--model.pretrained", "false", "--model.recipe", "dspmk"]
    ranks = ["--trainer.accelerator", "cpu", "--trainer.devices", 2]
    with mock.patch("ssnet_torch.training.datamodule.open_data", wraps=open_data) as opened:
        assert main(["fit", "--data.root", root, "--out", out / "command", *options, *ranks]) == 0
    results["opened"] = opened.call_count
    tuning = [*options[:4], "--model.recipe", "gap", "--model.finetune", "true", "--model.backbone_lr", 0.1]
    tuning += ["--trainer.max_steps", 1, "--data.batch_size", 4]
    assert main(["fit", "--data.root", root, "--out", out / "harmed", *tuning, *ranks]) == 0
    try:
        stopped = ["--out", out / "signalled", "--trainer.max_steps", 5, "--trainer.callbacks", "__main__.Signal"]
        main(["fit", "--data.root", root, *tuning, *ranks, *stopped])
    except SystemExit as stop:
        results["signalled"] = stop.code
    shared = [out / "whole" / "epoch=2.ckpt", root / "test", "--accelerator", "cpu", "--devices", 2, "--batch-size", 3]
    assert main(["predict", *shared, "--out", out / "predictions.csv"]) == 0
    assert main(["extract", *shared, "--out", out / "descriptors.pt"]) == 0
    torch.save(results, out / f"rank{rank}.pt")
