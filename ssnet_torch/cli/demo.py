"""``ssnet demo``."""

from collections.abc import Sequence
from pathlib import Path

from ssnet_torch.cli.options import add_model_options, command_parser


def main(argv: Sequence[str]) -> None:
    parser = command_parser("demo")
    parser.add_argument("--out", type=Path, default="runs/demo", metavar="DIR", help="gets stages.png")
    add_model_options(parser, backbone="resnet18")
    args = parser.parse_args(argv)

    from ssnet_torch import plots
    from ssnet_torch.data.samples import sample_crops, sample_photo
    from ssnet_torch.models.atomic import check_writable
    from ssnet_torch.training.metrics import classification_metrics
    from ssnet_torch.training.solving import outputs_for, solved_model

    check_writable(args.out / "stages.png")
    train, test = sample_crops().values()
    print(
        f"Fitting ssnet on {args.backbone} to {len(train)} crops from the left halves of {len(train.classes)} photos."
    )
    model = solved_model("ssnet", args.backbone, train, pretrained=args.pretrained, settings=args.settings)
    scores = classification_metrics(outputs_for(model, test), test.labels)  # type: ignore[arg-type]
    print(f"Accuracy on {len(test)} crops from their right halves: {scores['accuracy']:.1%}")

    args.out.mkdir(parents=True, exist_ok=True)
    plots.stages(model, [sample_photo(name) for name in ("astronaut", "coffee", "rocket")]).savefig(
        args.out / "stages.png"
    )
    print(f"Each stage is drawn in {args.out / 'stages.png'}")
    print("For your own images, in a folder for each class: ssnet fit --data.root FOLDER")
