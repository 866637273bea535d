"""Repeat the experiments of docs/retrieval.md, and print a line of Markdown for each result.

Each gives figures for all the classes, and then for a search among those alone that played no part in any choice.
"""

import argparse
from pathlib import Path

import torch

from ssnet_torch import create_model, fit
from ssnet_torch.data import ImageSet, image_loader, open_data
from ssnet_torch.models.recipes.salient_parts import BACKBONE
from ssnet_torch.retrieval.describer import Describer
from ssnet_torch.retrieval.metrics import retrieval_metrics
from ssnet_torch.retrieval.protocols import describe_all, joined
from ssnet_torch.retrieval.recipe_defaults import search_model
from ssnet_torch.runtime.devices import autocast, usable_device
from ssnet_torch.runtime.modes import seeded

METHODS = {
    "salient": ("salient", {}),
    "probe": ("probe", {}),
    "gap_matched": ("gap_matched", {"scales": [224]}),
    "gem": ("drop_in", {"pool": "gem", "size": 224}),
    "vlad": ("drop_in", {"pool": "vlad", "size": 224}),
    "roi_bow": ("roi_bow", {}),
}


def figures(descriptors: torch.Tensor, labels: torch.Tensor, args: argparse.Namespace, rerank: bool) -> torch.Tensor:
    """Precision at 10 and mAP, twice."""
    untouched = labels % 2 == 1 if args.tuned_on_first is None else labels >= args.tuned_on_first
    parts = [retrieval_metrics(descriptors[i], labels[i], at=[10], rerank=rerank) for i in (labels >= 0, untouched)]
    return 100 * torch.tensor([value for part in parts for value in part.values()])


def grids(images: ImageSet, args: argparse.Namespace) -> None:
    """RoI-BoW's study, on the recipes' own histograms. Means over vocabularies from three seeds."""
    for size in args.sizes:
        for recipe in ("bow", "roi_bow"):
            stages = create_model(recipe, grid_size=size).stages
            cells = [stages.features(batch) for batch, _ in image_loader(images, 16)]
            runs = []
            for seed in range(3):
                words = fit(stages.pool, cells, seed=seed, refit=True, progress=False)
                runs.append(figures(torch.cat([words(batch) for batch in cells]), images.labels, args, False))
            columns = (f"{column.mean():.1f} ± {column.std():.1f}" for column in torch.stack(runs).T)
            print(f"| {size} | {recipe} | {' | '.join(columns)} |", flush=True)


def methods(images: ImageSet, args: argparse.Namespace) -> None:
    """Each method as an index holds it, without and with re-ranking."""
    device = usable_device(None)
    for name in args.methods:
        recipe, settings = METHODS[name]
        with seeded(0):
            describer = Describer(search_model(recipe, args.backbone, **settings), args.dims).to(device)
        with autocast(device, args.precision):
            descriptors = describe_all(describer, joined([images])[0], cache=True, progress=False)
        for rerank in (False, True):
            found = " | ".join(f"{x:.1f}" for x in figures(descriptors, images.labels, args, rerank))
            print(f"| {name}{', re-ranked' * rerank} | {describer.out_features} | {found} |", flush=True)


def main() -> None:
    studies = {"grids": grids, "methods": methods}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval", description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("data", type=Path, help="a folder of class folders")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--backbone", default=BACKBONE)
    parser.add_argument("--dims", type=int, default=512)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--tuned-on-first", type=int, metavar="K", help="classes (default: the first, third and so on)")
    args = parser.parse_args()
    studies[args.study](open_data(args.data)["train"], args)


if __name__ == "__main__":
    main()
