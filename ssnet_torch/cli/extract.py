"""``ssnet extract``."""

from collections.abc import Sequence

from ssnet_torch.cli.files import files_parser, write_results


def main(argv: Sequence[str]) -> int:
    parser = files_parser("extract")
    parser.add_argument(
        "--out",
        default="descriptors.npz",
        metavar="FILE",
        help="gets 'paths' and 'descriptors'; .npz for numpy.load, or .pt or .pth for torch.load",
    )
    args = parser.parse_args(argv)

    from ssnet_torch.data.descriptors import SIGNATURE, SUFFIXES, write_descriptors
    from ssnet_torch.data.places import check_output
    from ssnet_torch.models.checkpoints import load

    check_output(args.out, SIGNATURE, SUFFIXES)
    model = load(args.checkpoint)
    return write_results(args, model, model.describe, lambda results: write_descriptors(args.out, results))
