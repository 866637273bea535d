"""``ssnet explain``."""

from collections.abc import Sequence
from pathlib import Path

from ssnet_torch.cli.files import load_classifier
from ssnet_torch.cli.options import add_single_device_option, command_parser


def main(argv: Sequence[str]) -> None:
    parser = command_parser("explain")
    parser.add_argument("checkpoint", metavar="CKPT", help="written by ssnet fit or ssnet_torch.save")
    parser.add_argument("image", metavar="IMAGE", type=Path)
    parser.add_argument("--label", help="the class to explain (default: the likeliest)")
    parser.add_argument("--out", type=Path, metavar="PNG", help="(default: a new explanation.png)")
    add_single_device_option(parser)
    args = parser.parse_args(argv)

    from ssnet_torch import plots
    from ssnet_torch.data.places import check_not_among, check_output, unused_path
    from ssnet_torch.runtime.devices import print_device, usable_device

    args.out = args.out or unused_path(Path("explanation"), ".png")
    check_output(args.out, rb"Matplotlib")
    check_not_among(args.out, [args.image, args.checkpoint])
    print_device(device := usable_device(args.device))
    figure = plots.explanation(load_classifier(args.checkpoint).to(device), args.image, args.label)  # type: ignore[arg-type]
    figure.write(args.out)
    print(f"Wrote {args.out}")
