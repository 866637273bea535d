"""``ssnet export``."""

from collections.abc import Sequence

from ssnet_torch.cli.options import command_parser


def main(argv: Sequence[str]) -> None:
    parser = command_parser("export")
    parser.add_argument("checkpoint", metavar="CKPT", help="written by ssnet fit or ssnet_torch.save")
    parser.add_argument("--out", default="model.onnx", metavar="FILE", help="(default: %(default)s)")
    args = parser.parse_args(argv)

    from ssnet_torch import export, load
    from ssnet_torch.data.places import check_output

    # An ONNX file starts with its version, and then the name of what made it.
    check_output(args.out, rb"^\x08.\x12\x07pytorch", [".onnx"])
    export(load(args.checkpoint), args.out)
    print(f"Wrote {args.out}. ONNX Runtime gives the same results with it as the model does.")
