"""Assigning groups to the train, val and test splits."""

import hashlib
from collections.abc import Mapping

HELD_OUT = 0.2
"""The share of the groups that goes to val. The same share goes to test."""


def assign_splits(has_pv: Mapping[str, bool], seed: int = 0) -> dict[str, str]:
    """Return the split of each group.

    Groups with PV are assigned separately from the others, so that train, then val, then test gets at least
    one. Groups are ordered by a hash of their names. The result is therefore the same on every machine, and
    few groups change their split when more are added.
    """
    splits: dict[str, str] = {}
    for with_pv in (True, False):
        names = sorted(
            (name for name, own in has_pv.items() if own == with_pv),
            key=lambda name: hashlib.sha256(f"{seed} {name!a}".encode()).digest(),
        )
        val = test = round(HELD_OUT * len(names))
        if with_pv and len(names) == 2:  # Rounding would leave val without PV.
            val = 1
        order = ["val"] * val + ["train"] * (len(names) - val - test) + ["test"] * test
        splits |= dict(zip(names, order, strict=True))
    return splits
