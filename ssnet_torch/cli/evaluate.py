"""``ssnet evaluate``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ssnet_torch.cli.options import (
    add_batch_options,
    add_cache_options,
    add_descriptor_options,
    add_model_options,
    add_single_device_option,
    command_parser,
    positive,
)

_OWN_OPTIONS = {
    "classification": ("train_per_class", "val_per_class", "test_per_class", "folds"),
    "retrieval": ("dims", "whiten"),
}
_RECORDED = ("recipe", "descriptor_length", "seconds", "runs")


def main(argv: Sequence[str]) -> None:
    parser = command_parser("evaluate")
    parser.add_argument("data", metavar="DATA", help="a folder of class folders or of splits of those, or a CSV")
    parser.add_argument(
        "--task",
        choices=list(_OWN_OPTIONS),
        default="classification",
        help="in retrieval, each image queries all the others (default: %(default)s)",
    )
    parser.add_argument("--recipes", default="salient,probe", help="names, joined by commas (default: %(default)s)")
    add_model_options(parser)
    parser.add_argument("--train-per-class", type=positive, metavar="N", help="train on N a class and test on the rest")
    parser.add_argument("--val-per-class", type=int, default=0, metavar="N", help="set N more aside, unused")
    parser.add_argument("--test-per-class", type=positive, metavar="N", help="test on at most N a class")
    parser.add_argument(
        "--folds", type=positive, metavar="K", help="cross-validate (default: 5, if nothing else splits)"
    )
    add_descriptor_options(parser)
    parser.add_argument("--repeats", type=positive, default=1, metavar="N", help="runs, each with the next seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", metavar="FILE", help="also write every run's figures here")
    parser.add_argument(
        "--pictures", default=True, metavar="DIR", help="draw here, over earlier ones (default: a new folder in runs/)"
    )
    parser.add_argument("--no-pictures", dest="pictures", action="store_false")
    parser.add_argument(
        "--skip-unreadable", action="store_true", help="leave out unreadable images instead of stopping"
    )
    add_single_device_option(parser)
    add_batch_options(parser)
    add_cache_options(parser)
    options = vars(parser.parse_args(argv))
    task = options.pop("task")
    for other in _OWN_OPTIONS.keys() - {task}:
        if given := [name for name in _OWN_OPTIONS[other] if options.pop(name, None)]:
            raise ValueError(f"--{given[0].replace('_', '-')} goes with --task {other}.")

    from ssnet_torch.data.places import check_not_among, check_output
    from ssnet_torch.evaluation.protocols import evaluate
    from ssnet_torch.evaluation.results import results_table
    from ssnet_torch.retrieval.protocols import evaluate_retrieval
    from ssnet_torch.runtime.devices import print_device, usable_device
    from ssnet_torch.runtime.files import check_writable, write_json

    out, options["recipes"] = options.pop("json"), [name.strip() for name in options["recipes"].split(",")]
    if out:
        check_output(out, rb'"options"')
        check_not_among(out, [options["data"]])
    pictures = options.pop("pictures")
    if folder := _picture_folder(pictures, options["data"]):
        check_writable(folder / "comparison.png")
    print_device(usable_device(options["device"]))
    results = evaluate_retrieval(**options) if task == "retrieval" else evaluate(**options)
    print(results_table(results))
    if out:
        figures = {r.recipe: r.summary() | {name: getattr(r, name) for name in _RECORDED} for r in results}
        write_json(out, {"options": {"task": task} | options, "results": figures})
    # Chosen again, since another run may have taken the new folder meanwhile.
    if folder := _picture_folder(pictures, options["data"]):
        _draw(results, folder)


def _picture_folder(pictures: str | bool, data: str) -> Path | None:
    from ssnet_torch.data.places import new_run_folder

    if isinstance(pictures, str):
        return Path(pictures).expanduser()
    return new_run_folder(data, "-evaluation") if pictures else None


def _draw(results: Sequence[Any], folder: Path) -> None:
    from ssnet_torch import plots

    plots.comparison(results).write(folder / "comparison.png")
    for result in results:
        if result.labels:
            title = result.recipe + (f", over {len(result.runs)} runs" if len(result.runs) > 1 else "")
            matrix = plots.confusion(result.predicted, result.labels, result.classes, title)
            matrix.write(folder / f"confusion_{result.recipe}.png")
    print(f"The pictures are in {folder}")
