"""The lines that end every command."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from pvlight.jobs.overrides import quoted
from pvlight.jobs.settings import DataSettings


def print_closing_lines(written: Iterable[Path], following: Iterable[object]) -> None:
    """Print the paths that a command wrote, and the command that usually comes next, if there is one."""
    print("", "Wrote", *(f"  {path}" for path in written), sep="\n")
    if command := shlex.join(map(str, following)):
        print(f"Next\n  {command}")


def evaluate_command(data: DataSettings, checkpoint: Path) -> list[object]:
    """Return the command that evaluates ``checkpoint``, and reads the masks in the same way."""
    masks = {
        "mask_suffix": data.mask_suffix and quoted(data.mask_suffix),
        "positive_values": data.positive_values,
        "mask_threshold": data.mask_threshold,
    }
    overrides = [f"data.{key}={value}" for key, value in masks.items() if value is not None]
    return ["pvlight", "evaluate", data.root, checkpoint, checkpoint.parent / "evaluation", *overrides]
