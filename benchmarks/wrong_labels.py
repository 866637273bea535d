"""Change 5% of a set's labels at random, run ssnet fit, and count how many of them lead its review."""

import argparse
import csv
import random
import tempfile
from pathlib import Path

from ssnet_torch.cli import main as ssnet
from ssnet_torch.data.tables import write_csv


def found_in_review(labels: dict[str, str], seed: int, folder: Path) -> tuple[int, int]:
    """How many changed labels are in the first tenth of review.csv, and how many there are."""
    rng, classes = random.Random(100 + seed), sorted(set(labels.values()))
    paths = rng.sample(list(labels), round(0.05 * len(labels)))
    changed = {path: rng.choice([name for name in classes if name != labels[path]]) for path in paths}
    manifest, run = folder / f"{seed}.csv", folder / str(seed)
    write_csv(manifest, ["path", "labels"], (labels | changed).items())
    if ssnet(["fit", f"--data.root={manifest}", f"--out={run}", f"--model.cache={folder / 'cache'}"]):
        raise SystemExit(1)
    rows = list(csv.DictReader((run / "review.csv").read_text("utf-8-sig").splitlines()))
    return sum(row["path"] in changed for row in rows[: len(rows) // 10]), len(changed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of class folders, of which 20 images each are used")
    parser.add_argument("--draws", type=int, default=1, help="how many times to change labels and fit")
    args = parser.parse_args()
    rng, folders = random.Random(0), sorted(path for path in args.data.resolve().iterdir() if path.is_dir())
    labels = {str(path): folder.name for folder in folders for path in rng.sample(sorted(folder.iterdir()), 20)}
    with tempfile.TemporaryDirectory() as folder:
        counts = [found_in_review(labels, seed, Path(folder)) for seed in range(args.draws)]
    print("Changed labels in the first tenth of the review:", ", ".join(f"{found} of {n}" for found, n in counts))


if __name__ == "__main__":
    main()
