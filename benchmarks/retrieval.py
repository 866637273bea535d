"""Repeat the experiments of docs/retrieval.md, and print a line of Markdown for each result.

Each gives precision at 10 and mAP for all the classes, and then for every second class alone, starting with the second.
No setting was chosen on those.
"""

import argparse
from pathlib import Path

import torch

from ssnet_torch import create_model, fit
from ssnet_torch.data import ImageSet, image_loader, open_data
from ssnet_torch.models.fitting.driver import solve
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.retrieval.describer import Describer, search_model
from ssnet_torch.retrieval.metrics import retrieval_metrics
from ssnet_torch.runtime.devices import autocast


def figures(descriptors: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    parts = [retrieval_metrics(descriptors[rows], labels[rows], at=[10]) for rows in (labels >= 0, labels % 2 == 1)]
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
                runs.append(figures(torch.cat([words(batch) for batch in cells]), images.labels))
            columns = (f"{column.mean():.1f} ± {column.std():.1f}" for column in torch.stack(runs).T)
            print(f"| {size} | {recipe} | {' | '.join(columns)} |", flush=True)


def recipes(images: ImageSet, args: argparse.Namespace) -> None:
    """Each recipe as an index holds it."""
    for recipe in args.recipes:
        describer = Describer(search_model(recipe, args.backbone))
        with autocast(torch.device("cpu"), args.precision):
            solve(describer, ImageSet.from_paths(images.items[: args.first]), progress=False)
            descriptors = outputs_for(describer.model, images, describer, progress=False)
        found = figures(descriptors, images.labels)
        print(f"| {recipe} | {describer.out_features} | {' | '.join(f'{x:.1f}' for x in found)} |", flush=True)


def main() -> None:
    studies = {"grids": grids, "recipes": recipes}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval", description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("data", type=Path, help="a folder of class folders")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--recipes", nargs="+", default=["bow", "roi_bow", "gap", "gap_matched", "ssnet"])
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--first", type=int, metavar="N", help="fit the recipes to the first N images alone")
    args = parser.parse_args()
    studies[args.study](open_data(args.data)["train"], args)


if __name__ == "__main__":
    main()
