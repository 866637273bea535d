"""The default recipe beside its baselines, and what each kind of part adds, on the same splits.

    python -m benchmarks.accuracy DATA --sets cars40,birds40 [--backbone NAME] [--shots 2,5,20]

The parts of ``probe`` and ``salient`` are among those of ``ssnet``, so each split is described once, and the head is
solved on each subset of the parts. Figures are mean class accuracy in percent, over three seeded repeats.
"""

import argparse
import statistics
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ssnet_torch.data import ImageSet, open_data, split_per_class
from ssnet_torch.evaluation import classification_metrics
from ssnet_torch.models.fitting.driver import solved_model
from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.heads.solve import solve_head
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.models.recipes.salient_parts import BACKBONE
from ssnet_torch.runtime.devices import autocast, usable_device

PROTOCOLS = {
    "cars40": {"train_per_class": 10},
    "birds40": {"train_per_class": 2, "test_per_class": 25},
    "aerial21": {"train_per_class": 5},
    "corel2k": {"train_per_class": 50},
    "scene15": {"train_per_class": 100},
    "flowers17": {"train_per_class": 40, "val_per_class": 20},
}
SALIENT = ("first_order", "salient_moments", "moments")
KINDS = {"salient": SALIENT, "ssnet": (*SALIENT, "regions")}
ABLATIONS = {
    "no saliency": ("first_order", "moments"),
    "no second order": ("first_order",),
    "regions for cells": ("first_order", "regions"),
}
OPTIONS = {"cache": True, "progress": False}


def our_head(train, test, labels, count, parts=None):
    solve_head(head := LinearHead(train.shape[1], count), train, labels, parts=parts)
    return head(test)


def logistic_regression(train, test, labels):
    """With its penalty, and whether to standardise, chosen by cross-validation on the training images."""
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
    grid = [
        {"logisticregression__C": [0.01, 0.3, 10]},
        {"standardscaler": ["passthrough"], "logisticregression__C": [10, 300, 10_000]},
    ]
    folds = StratifiedKFold(min(3, int(labels.bincount().min())))
    with warnings.catch_warnings(action="ignore"):
        search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=folds).fit(train.numpy(), labels.numpy())
    return torch.from_numpy(search.decision_function(test.numpy()))


def logits_of_each(split, seed, args):
    building = {"pretrained": True, "settings": {"scales": [224]}, "seed": seed} | OPTIONS
    labels, count = split["train"].labels, len(split["train"].classes)
    with autocast(usable_device(None), args.precision):
        unlabelled = ImageSet.from_paths(split["train"].items)
        model = solved_model("salient" if args.shots else "ssnet", args.backbone, unlabelled, **building)
        train, test = (outputs_for(model, split[name], **OPTIONS) for name in ("train", "test"))
        if not model.backbone.has_token:
            baseline = solved_model("gap_matched", args.backbone, split["train"], **building)
            yield "gap_matched", outputs_for(baseline, split["test"], **OPTIONS)
    widths = model.last_stage.widths

    def select(names):
        parts = [dict(zip(widths, x.split(list(widths.values()), dim=1), strict=True)) for x in (train, test)]
        return [torch.cat([each[name] for name in names], dim=1) for each in parts]

    probe = [torch.nn.functional.normalize(x) for x in select(["first_order -1"])]
    yield "probe", our_head(*probe, labels, count)
    yield "probe, logistic", logistic_regression(*probe, labels)
    for title, kinds in ({"salient": SALIENT} if args.shots else KINDS | (ABLATIONS if args.ablate else {})).items():
        names = [name for name in widths if name.split()[0] in kinds]
        yield title, our_head(*select(names), labels, count, [widths[name] for name in names])
        if title == "salient" and args.ablate:
            yield "even weights", our_head(*select(names), labels, count)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="holds a folder of class folders for each set")
    parser.add_argument("--sets", default=",".join(PROTOCOLS))
    parser.add_argument("--backbone", default=BACKBONE)
    parser.add_argument("--shots", help="train on so many a class and test on 15, in place of the set's protocol")
    parser.add_argument("--ablate", action="store_true", help="also leave out each kind of part")
    parser.add_argument("--precision", default="bf16-mixed")
    args = parser.parse_args()
    for name in args.sets.split(","):
        images = open_data(args.data / name)["train"]
        shots = [{"train_per_class": int(n), "test_per_class": 15} for n in args.shots.split(",")] if args.shots else []
        for protocol in shots or [PROTOCOLS[name]]:
            scores = defaultdict(list)
            for seed in range(3):
                split = split_per_class(images, seed=seed, **protocol)
                for title, logits in logits_of_each(split, seed, args):
                    metrics = classification_metrics(logits, split["test"].labels)
                    scores[title].append(100 * metrics["mean_class_accuracy"])
            cells = [f"{title} {statistics.fmean(s):.1f} ± {statistics.stdev(s):.1f}" for title, s in scores.items()]
            print(f"{name}, {protocol['train_per_class']} a class: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
