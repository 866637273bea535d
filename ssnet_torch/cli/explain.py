"""``ssnet explain``."""

from collections.abc import Sequence
from pathlib import Path

from ssnet_torch.cli.options import command_parser


def main(argv: Sequence[str]) -> None:
    parser = command_parser("explain")
    parser.add_argument("checkpoint", metavar="CKPT", help="written by ssnet fit or ssnet_torch.save")
    parser.add_argument("image", metavar="IMAGE", type=Path)
    parser.add_argument("--label", help="the class to explain (default: the likeliest)")
    parser.add_argument("--out", type=Path, metavar="PNG", help="(default: a new explanation.png)")
    args = parser.parse_args(argv)

    from ssnet_torch import load, plots
    from ssnet_torch.data.places import check_not_among, unused_path
    from ssnet_torch.runtime.files import check_writable

    args.out = args.out or unused_path(Path("explanation"), ".png")
    check_writable(args.out)
    check_not_among(args.out, [args.image, args.checkpoint])
    figure = plots.explanation(load(args.checkpoint), args.image, args.label)  # type: ignore[arg-type]
    figure.write(args.out)
    print(f"Wrote {args.out}")
