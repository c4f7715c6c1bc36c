"""Dealing groups into train, val and test."""

import hashlib
from collections.abc import Mapping

HELD_OUT = 0.2
"""The share of the groups in val, and again in test."""


def assign_splits(has_pv: Mapping[str, bool], seed: int = 0) -> dict[str, str]:
    """Each group's split. Those with PV are dealt apart, so that train, val and test, in turn, get some.

    The order is that of a hash of the names: it is the same on any machine, and few groups change their
    split when more are added.
    """
    splits: dict[str, str] = {}
    for kind in (True, False):
        names = sorted(
            (name for name, own in has_pv.items() if own == kind),
            key=lambda name: hashlib.sha256(f"{seed} {name!a}".encode()).digest(),
        )
        due = round(HELD_OUT * len(names))
        val, test = (max(due, kind and len(names) > needed) for needed in (1, 2))
        order = ["val"] * val + ["train"] * (len(names) - val - test) + ["test"] * test
        splits |= dict(zip(names, order, strict=True))
    return splits
