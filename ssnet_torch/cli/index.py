"""``ssnet index``."""

from collections.abc import Sequence

from ssnet_torch.cli.files import report_failures
from ssnet_torch.cli.options import (
    add_batch_options,
    add_cache_options,
    add_descriptor_options,
    add_model_options,
    add_single_device_option,
    command_parser,
)


def main(argv: Sequence[str]) -> int:
    parser = command_parser("index")
    parser.add_argument("paths", metavar="PATH", nargs="+", help="images, or folders to search at any depth")
    parser.add_argument("--out", dest="folder", required=True, metavar="DIR", help="the index to make, or to add to")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--recipe", help="(default: the index's own, or salient for a new one)")
    source.add_argument("--checkpoint", metavar="CKPT", help="written by ssnet fit or ssnet_torch.save")
    add_model_options(parser)
    add_descriptor_options(parser)
    parser.add_argument(
        "--prune", action="store_true", help="also drop missing files outside these folders, and on offline drives"
    )
    parser.add_argument("--seed", type=int, default=0)
    add_single_device_option(parser)
    add_batch_options(parser)
    add_cache_options(parser)
    parser.set_defaults(cache=False)
    options = vars(parser.parse_args(argv))

    from ssnet_torch.models.checkpoints import load
    from ssnet_torch.retrieval.building import index_images
    from ssnet_torch.runtime.devices import print_device, usable_device

    prune = options.pop("prune")
    print_device(usable_device(options["device"]))
    if checkpoint := options.pop("checkpoint"):
        options["recipe"] = load(checkpoint)
    index, changes = index_images(**options)
    dropped = changes.dropped + (index.prune() if prune else 0)
    counts = f"{changes.added} added, {changes.updated} updated, {changes.unchanged} unchanged, {dropped} dropped"
    print(f"{options['folder']} holds {len(index)} images: {counts}, {len(changes.failures)} unreadable.")
    return report_failures(changes.failures)
