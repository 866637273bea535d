"""``ssnet predict``."""

from collections.abc import Sequence
from typing import Any

from ssnet_torch.cli.files import files_parser, write_results


def main(argv: Sequence[str]) -> int:
    parser = files_parser("predict")
    parser.add_argument(
        "--out", default="predictions.csv", metavar="CSV", help="gets the columns path, label and score"
    )
    args = parser.parse_args(argv)

    from ssnet_torch.data.tables import write_csv
    from ssnet_torch.models.checkpoints import load
    from ssnet_torch.models.labels import label_and_score

    model = load(args.checkpoint)
    if not model.num_classes:
        raise ValueError(f"{args.checkpoint} has no classes to predict: use ssnet extract for its descriptors.")

    def write(results: Any) -> None:
        rows = ((str(path), *label_and_score(logits, model.classes, model.multilabel)) for path, logits in results)
        write_csv(args.out, ("path", "label", "score"), rows)

    return write_results(args, model, model, write)
