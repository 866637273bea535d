"""The settings that a user gives to a run."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

# Under Any, the command line's parser would import and build whatever a "class_path" names.
Plain = bool | int | float | list | dict | str | None


def run_seed(own: int | None) -> int:
    """A part's own seed; or else that of Lightning's ``seed_everything``; or else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0)) if own is None else own


def check_agrees(options: Mapping[str, Any], blueprint: dict[str, Any]) -> None:
    """Refuse a recipe, a backbone or settings that contradict a saved model's. What was not given cannot."""
    given: dict[str, Any] = {name: options[name] for name in ("recipe", "backbone", "settings") if name in blueprint}
    if changed := "; ".join(_differences(given, blueprint)):
        raise ValueError(f"The model differs from the checkpoint's: {changed}. Leave that out, or start a new run.")


def _differences(given: dict[str, Any], saved: dict[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if isinstance(value, dict) and isinstance(saved.get(name), dict):
            yield from _differences(value, saved[name])
        elif value is not None and value != saved.get(name):
            yield f"{name} is {value!r}, not {saved.get(name)!r}"
