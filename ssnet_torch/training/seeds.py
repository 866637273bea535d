"""One seed for a whole run."""

import os


def run_seed(own: int | None) -> int:
    """A part's own seed; or else that of Lightning's ``seed_everything``; or else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0)) if own is None else own
