"""``ssnet predict``."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ssnet_torch.cli.files import files_parser, load_classifier, write_results
from ssnet_torch.cli.options import positive

if TYPE_CHECKING:
    from torch import Tensor

_COLUMNS = ("path", "label", "score", "novelty")


def main(argv: Sequence[str]) -> int:
    parser = files_parser("predict")
    parser.add_argument("--out", default="predictions.csv", metavar="CSV", help="gets path, label, score and novelty")
    parser.add_argument("--top", type=positive, default=1, metavar="K", help="give the K likeliest classes")
    parser.add_argument(
        "--max-novelty",
        type=_share,
        metavar="N",
        help="give no label to an image whose novelty is above N, such as 0.95",
    )
    args = parser.parse_args(argv)

    from ssnet_torch.data.places import check_output, table_signature
    from ssnet_torch.data.tables import write_csv
    from ssnet_torch.models.inference import logits_and_novelty

    check_output(args.out, table_signature(_COLUMNS[:3]), suffixes=(".csv", ".txt"))
    model = load_classifier(args.checkpoint)
    if args.max_novelty is not None and model.novelty is None:
        raise ValueError(f"{args.checkpoint} does not measure novelty: fit it again, or leave out --max-novelty.")
    top = min(args.top, model.num_classes)
    header = [*_COLUMNS, *(f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "score"))]

    def write(results: Any) -> None:
        write_csv(args.out, header, (_row(model, path, values, top, args.max_novelty) for path, values in results))

    return write_results(args, model, lambda images: logits_and_novelty(model, images), write)


def _row(model: Any, path: Path, values: "Tensor", top: int, max_novelty: float | None) -> list[Any]:
    from ssnet_torch.models.labels import label_and_score, probabilities

    logits, count = values[: model.num_classes], model.num_classes
    novelty = round(float(values[count]), 6) if len(values) > count else None
    cells: list[Any]
    if novelty is not None and max_novelty is not None and novelty > max_novelty:
        cells = [None] * (2 * top)
    elif model.multilabel and top == 1:
        cells = list(label_and_score(logits, model.classes, multilabel=True))
    else:
        chances, ranked = probabilities(logits, model.multilabel).sort(descending=True, stable=True)
        pairs = zip(ranked[:top].tolist(), chances[:top].tolist(), strict=True)
        cells = [cell for k, chance in pairs for cell in (model.classes[k], round(chance, 6))]
    return [str(path), *cells[:2], novelty, *cells[2:]]


def _share(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) > 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return float(text)
