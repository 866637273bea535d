"""Switch each part of ssnet off in turn, and print what that does to the mean class accuracy and the mAP.

To describe each image only once a row, PCA and the like, which use no labels, are fitted to the first repeat's
training images alone. The head is solved for every repeat.
"""

import argparse
import statistics
from typing import Any

import torch

from ssnet_torch.data import ImageSet, open_data, split_per_class
from ssnet_torch.evaluation.metrics import classification_metrics
from ssnet_torch.models.fitting.driver import solved_model
from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.heads.solve import solve_head
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.runtime.devices import autocast, default_device

SWITCHES: list[dict[str, Any]] = [
    {},
    {"superpixels": False},
    {"saliency": False},
    {"gmp": False},
    {"singles": 1},
    {"second_order": False},
    {"whole_image": 0},
    {"standardize": False},
]


def figures(
    images: ImageSet, splits: list[dict[str, ImageSet]], settings: dict[str, Any], args: argparse.Namespace
) -> list[dict[str, float]]:
    """Each repeat's test figures."""
    unlabelled = ImageSet.from_paths(splits[0]["train"].names)
    with autocast(torch.device(default_device()), args.precision):
        model = solved_model("ssnet", args.backbone, unlabelled, pretrained=True, settings=settings, batch_size=8)
        described = dict(zip(images.names, outputs_for(model, images, batch_size=8), strict=True))
    runs = []
    for split in splits:
        train, test = (torch.stack([described[name] for name in split[part].names]) for part in ("train", "test"))
        head = LinearHead(model.out_features, len(images.classes))
        solve_head(head, train, split["train"].labels)
        runs.append(classification_metrics(head(test).detach(), split["test"].labels))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of class folders")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--train-per-class", type=int, required=True)
    parser.add_argument("--val-per-class", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", default="32-true")
    args = parser.parse_args()

    images = open_data(args.data)["train"]
    counts = {"train_per_class": args.train_per_class, "val_per_class": args.val_per_class}
    splits = [split_per_class(images, **counts, seed=seed) for seed in range(args.repeats)]
    print("| Setting | Mean class accuracy | Change, repeat by repeat | mAP |\n" + "|---" * 4 + "|")
    whole: list[float] = []
    for settings in SWITCHES:
        runs = figures(images, splits, settings, args)
        accuracy, ranking = ([100 * run[name] for run in runs] for name in ("mean_class_accuracy", "map"))
        whole = whole or accuracy
        change = [own - other for own, other in zip(accuracy, whole, strict=True)]
        cells = [f"{statistics.fmean(v):.1f} ± {statistics.stdev(v):.1f}" for v in (accuracy, change, ranking)]
        name = ", ".join(f"{key}={value}" for key, value in settings.items()) or "the defaults"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
