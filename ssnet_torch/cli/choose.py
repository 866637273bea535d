"""``ssnet choose``."""

import shlex
from collections.abc import Sequence

from ssnet_torch.cli.options import (
    MergeSettings,
    add_model_options,
    add_single_device_option,
    command_parser,
    positive,
    setting,
)


def main(argv: Sequence[str]) -> None:
    parser = command_parser("choose")
    parser.add_argument("data", metavar="DATA", help="a folder or a CSV; only its training images are used")
    parser.add_argument("--recipe", default="salient", help="(default: %(default)s)")
    parser.add_argument(
        "--try",
        dest="candidates",
        type=setting,
        action=MergeSettings,
        default={},
        required=True,
        metavar="NAME=[VALUES]",
        help="a setting's candidates, such as 'reduce_to=[64,128]'; may be repeated",
    )
    add_model_options(parser)
    parser.add_argument(
        "--share-stages", action="store_true", help="fit PCA and codebooks once, for settings that act after them"
    )
    parser.add_argument(
        "--train-per-class", type=positive, metavar="N", help="use the N a class that evaluate's first run trains on"
    )
    parser.add_argument("--seed", type=int, default=0)
    add_single_device_option(parser)
    parser.add_argument("--batch-size", type=positive, help="images in one pass (default: as suits the device)")
    options = vars(parser.parse_args(argv))

    from ssnet_torch.data.sources import open_data
    from ssnet_torch.data.splits import split_per_class
    from ssnet_torch.evaluation.choosing import choose_settings
    from ssnet_torch.runtime.devices import print_device, usable_device

    images, count = open_data(options.pop("data"))["train"], options.pop("train_per_class")
    if count:
        images = split_per_class(images, count, seed=options["seed"])["train"]
    print_device(usable_device(options["device"]))
    trials = choose_settings(images, **options)
    print("Log loss  Mean class accuracy  Settings, best first")
    for trial in trials:
        settings = (f"{name}={value}".replace(", ", ",") for name, value in trial.settings.items())
        chosen = " ".join(f"--set {shlex.quote(text)}" for text in settings)
        print(f"{trial.metrics['loss']:8.3f}  {100 * trial.metrics['mean_class_accuracy']:19.1f}  {chosen}")
