"""What each of two real processes does for test_ddp.py. Run by torchrun, with the data and output folders."""

import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint

from ssnet_torch import fit
from ssnet_torch.cli import main
from ssnet_torch.nn import FisherPool
from ssnet_torch.training import ClassifierModule, ImageDataModule
from tests.photos import BACKBONE, SMALL


def train(root, out, devices, finetune, resume=None):
    torch.manual_seed(0)
    module = ClassifierModule("ssnet", BACKBONE, SMALL, pretrained=False, finetune=finetune, freeze_epochs=1, lr=1e-3)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(out, "{epoch}", save_top_k=-1)],
    )
    data = ImageDataModule(root, batch_size=4, num_workers=0)
    trainer.fit(module, data, ckpt_path=resume)
    scores = trainer.test(module, data, verbose=False)[0]
    return {"state": module.state_dict(), "scores": scores}


if __name__ == "__main__":
    root, out = map(Path, sys.argv[1:])
    results = {
        "frozen": train(root, out / "frozen", 2, finetune=False),
        "whole": train(root, out / "whole", 2, finetune=True),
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
    assert main(["fit", "--data.root", root, "--out", out / "command", *options, *ranks]) == 0
    tuning = [*options[:4], "--model.recipe", "gap", "--model.finetune", "true", "--model.backbone_lr", 0.1]
    tuning += ["--trainer.max_steps", 1, "--data.batch_size", 4]
    assert main(["fit", "--data.root", root, "--out", out / "harmed", *tuning, *ranks]) == 0
    shared = [out / "whole" / "epoch=2.ckpt", root / "test", "--accelerator", "cpu", "--devices", 2, "--batch-size", 3]
    assert main(["predict", *shared, "--out", out / "predictions.csv"]) == 0
    assert main(["extract", *shared, "--out", out / "descriptors.pt"]) == 0
    torch.save(results, out / f"rank{rank}.pt")
