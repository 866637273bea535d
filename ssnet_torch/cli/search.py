"""``ssnet search``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ssnet_torch.cli.files import report_failures
from ssnet_torch.cli.options import add_batch_options, add_single_device_option, command_parser, positive

_COLUMNS = ("query", "rank", "path", "distance")


def main(argv: Sequence[str]) -> int:
    parser = command_parser("search")
    parser.add_argument("folder", metavar="DIR", help="written by ssnet index")
    parser.add_argument("paths", metavar="IMAGE", nargs="+", help="the queries, or folders of them")
    parser.add_argument("--top", type=positive, default=10, metavar="K", help="matches for each (default: %(default)s)")
    parser.add_argument("--out", metavar="CSV", help="gets the columns query, rank, path and distance (default: print)")
    parser.add_argument("--sheet", metavar="PNG", help="also draw each query beside its matches")
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--rerank", action=switch, help="favour images whose neighbours are like the query's (default)")
    parser.add_argument("--skip-missing", action=switch, help="leave out images whose files are missing (default)")
    add_single_device_option(parser)
    add_batch_options(parser)
    args = parser.parse_args(argv)

    from ssnet_torch.data.images import none_readable
    from ssnet_torch.data.places import check_not_among
    from ssnet_torch.data.tables import write_csv
    from ssnet_torch.retrieval.index import open_index
    from ssnet_torch.runtime.devices import print_device, usable_device

    _check_outputs(args.out, args.sheet)
    print_device(usable_device(args.device))
    names = ("device", "precision", "batch_size", "rerank", "skip_missing")
    index = open_index(args.folder, **{name: value for name in names if (value := getattr(args, name)) is not None})
    found, failures = index.search_files(args.paths, args.top)
    if not found:
        raise none_readable(failures)
    if args.sheet and Path(args.sheet).exists():
        check_not_among(args.sheet, [*found, *index.paths])
    rows = [
        (str(query), rank, str(match.path), f"{match.distance:.6f}")
        for query, matches in found.items()
        for rank, match in enumerate(matches, start=1)
    ]
    if args.out:
        write_csv(args.out, _COLUMNS, rows)
        print(f"Wrote the matches of {len(found)} of {len(found) + len(failures)} images to {args.out}")
    else:
        for row in (_COLUMNS, *rows):
            print(*row, sep="\t")
    if args.sheet:
        from ssnet_torch.retrieval.contact_sheets import contact_sheet, save_sheet

        save_sheet(contact_sheet(found.items(), index.describer.model.intensity_range), Path(args.sheet))
    return report_failures(failures)


def _check_outputs(out: str | None, sheet: str | None) -> None:
    from ssnet_torch.data.places import check_output, table_signature

    if out:
        check_output(out, table_signature(_COLUMNS), [".csv"])
    if sheet:
        from ssnet_torch.retrieval.contact_sheets import SIGNATURE

        check_output(sheet, SIGNATURE.encode(), [".png", ".jpg", ".jpeg"])
    if out and sheet and Path(out).resolve() == Path(sheet).resolve():
        raise ValueError(f"--out and --sheet both name {out}: give each its own file.")
