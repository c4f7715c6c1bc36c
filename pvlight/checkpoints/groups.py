"""The names of groups of tiles as a model holds them: as salted hashes.

A group's name is often a place, and a model is passed on. A hash does not give the name back, and still tells
whether a tile at hand belongs to one of the model's groups. Whoever guesses a name can confirm it.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from pvlight.calibration.record import CalibrationRecord

# Hashes this short give a search through all coordinates false hits, and a real data set next to none.
_DIGEST_BYTES = 5
_HASHED = re.compile(r"([0-9a-f]{16}):[0-9a-f]{10}")


def hashed_groups(groups: Iterable[str]) -> list[str]:
    """Replace each name by `salt:hash`. Entries that are hashed already stay as they are."""
    entries = set(groups)
    names = sorted(entry for entry in entries if not _HASHED.fullmatch(entry))
    # The salt comes from all the names, so that each data set has its own and a run can be repeated.
    salt = hashlib.sha256(ascii(names).encode()).hexdigest()[:16]
    return sorted(entries.difference(names) | {_hashed(name, salt) for name in names})


def stored_record(record: CalibrationRecord) -> dict[str, Any]:
    """Return the record as a file holds it. Those of earlier releases have their groups' names."""
    return record.to_dict() | {"groups": hashed_groups(record.groups)}


def known_groups(names: Iterable[str], groups: Iterable[str]) -> set[str]:
    """Return those of ``names`` that are among ``groups``, whether hashed or not."""
    entries = set(groups)
    salts = {match[1] for entry in entries if (match := _HASHED.fullmatch(entry))}
    return {name for name in names if name in entries or any(_hashed(name, one) in entries for one in salts)}


def _hashed(name: str, salt: str) -> str:
    digest = hashlib.blake2b(ascii(name).encode(), digest_size=_DIGEST_BYTES, salt=salt.encode())
    return f"{salt}:{digest.hexdigest()}"
