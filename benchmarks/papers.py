"""Repeat the experiments of docs/papers.md, and print a line of Markdown for each result."""

import argparse
from pathlib import Path
from typing import Any

from ssnet_torch.data.sources import open_data
from ssnet_torch.data.splits import split_per_class
from ssnet_torch.evaluation.metrics import classification_metrics
from ssnet_torch.evaluation.protocols import evaluate
from ssnet_torch.models.fitting.driver import solve
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.models.registry import create_model
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.runtime.devices import default_device

PROTOCOLS: dict[str, dict[str, Any]] = {
    "scene15": {"train_per_class": 100, "repeats": 5},
    "flowers17": {"train_per_class": 40, "val_per_class": 20, "repeats": 3},
}
SALIENCY_RATIOS = {"scene15": 0.85, "flowers17": 0.8}
GREY = {"opponent": False, "color_levels": 1}


def report(data: Path, protocol: dict[str, Any], recipe: str, backbone: str | None = None, **settings: Any) -> None:
    (result,) = evaluate(data, [recipe], backbone, settings=settings, **protocol)
    figures = {name: 100 * value for name, value in result.summary()["mean_class_accuracy"].items()}
    spread = f" ± {figures['std']:.1f}" if len(result.runs) > 1 else ""
    print(f"| {data.name} | {recipe} | {settings} | {result.descriptor_length:,} | {figures['mean']:.1f}{spread} |")


def recipes(data: Path) -> None:
    """The recipes on dense SIFT as they come, by the full protocol."""
    for recipe in ("fisher_sift", "ssnet_sift", "scc"):
        report(data, PROTOCOLS[data.name], recipe)


def coordinates(data: Path) -> None:
    """Coordinate coding against the spatial pyramid, by the full protocol."""
    for settings in (GREY, GREY | {"coordinates": 0, "spatial_levels": 3}):
        report(data, PROTOCOLS[data.name], "scc", **settings)


def encoders(data: Path) -> None:
    """SSNet's Tables 1 and 2 on one small split. An encoder's four rows share their PCA and codebook."""
    split = split_per_class(open_data(data)["train"], 30, test_per_class=30, seed=0)
    rows = {
        "plain": {"pooling": "plain"},
        "WSOAP": {"pooling": "wsoap", "saliency_ratio": 1},
        "WSOMP": {"saliency_ratio": 1},
        "SSNet": {"saliency_ratio": SALIENCY_RATIOS[data.name]},
    }
    for encoder in ("fisher", "vlad", "llc", "sparse"):
        fitted: dict[type, Fittable] = {}
        for row, settings in rows.items():
            model = create_model(
                "ssnet_sift_paper", None, len(split["train"].classes), encoder=encoder, step=8, **settings
            )
            for stage in model.modules():
                if isinstance(stage, Fittable) and fitted.setdefault(type(stage), stage) is not stage:
                    stage.load_state_dict(fitted[type(stage)].state_dict())
            solve(model.to(default_device()), split["train"], batch_size=4)
            metrics = classification_metrics(outputs_for(model, split["test"], batch_size=4), split["test"].labels)
            accuracy = 100 * metrics["mean_class_accuracy"]
            print(f"| {data.name} | {encoder} | {row} | {model.out_features:,} | {accuracy:.1f} |")


def cnn(data: Path) -> None:
    """SSNet's Table 3 on a small subset, with VGG-16 in bfloat16."""
    protocol = {"train_per_class": 20, "test_per_class": 20, "precision": "bf16-mixed"}
    report(data, protocol, "ssnet_paper", saliency_ratio=SALIENCY_RATIOS[data.name])
    report(data, protocol, "ssnet_paper", pooling="plain")


def main() -> None:
    tables = {table.__name__: table for table in (recipes, coordinates, encoders, cnn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds scene15/ and flowers17/")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--sets", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    args = parser.parse_args()
    for table in args.tables:
        for name in args.sets:
            tables[table](args.data / name)


if __name__ == "__main__":
    main()
