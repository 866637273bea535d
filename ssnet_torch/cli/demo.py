"""``ssnet demo``."""

from collections.abc import Sequence
from pathlib import Path

from ssnet_torch.cli.options import add_model_options, command_parser


def main(argv: Sequence[str]) -> None:
    parser = command_parser("demo")
    parser.add_argument("--out", type=Path, default="runs/demo", metavar="DIR", help="gets the pictures")
    parser.add_argument("--recipe", default="salient", help="(default: %(default)s)")
    add_model_options(parser)
    args = parser.parse_args(argv)

    from ssnet_torch import plots
    from ssnet_torch.data import hold_out, open_data, sample_folder, sample_photo
    from ssnet_torch.evaluation.metrics import classification_metrics
    from ssnet_torch.models.fitting.driver import solved_model
    from ssnet_torch.models.inference import outputs_for
    from ssnet_torch.runtime.devices import print_device, usable_device
    from ssnet_torch.runtime.files import check_writable

    stages, explanation = args.out / "stages.png", args.out / "explanation.png"
    check_writable(stages)
    train, test = hold_out(open_data(sample_folder())["train"], 1 / 3)
    print_device(usable_device(None))
    print(f"Fitting {args.recipe} to tell which of {len(train.classes)} photos a tile is from.")
    model = solved_model(args.recipe, args.backbone, train, pretrained=args.pretrained, settings=args.settings)
    scores = classification_metrics(outputs_for(model, test), test.labels)  # type: ignore[arg-type]
    print(f"Accuracy on {len(test)} new tiles, after fitting to {len(train)}: {scores['accuracy']:.1%}")

    plots.stages(model, [sample_photo(name) for name in ("cat", "coffee", "rocket")]).write(stages)
    plots.explanation(model, sample_photo("cat")).write(explanation)
    print(f"Each stage is drawn in {stages}, and what decided a class in {explanation}")
    print("For your own images, in a folder for each class: ssnet fit --data.root FOLDER")
