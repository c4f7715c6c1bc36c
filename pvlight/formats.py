"""The format number of each kind of file, and the migrations that bring older files up to date."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from pvlight.errors import InputError

Content = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """One kind of stored content.

    A field may be added without a new number, provided that readers give it a default. Any other change
    needs a migration, and adding one raises the number.

    Attributes:
        kind: What messages call the content.
        migrations: The first turns format 1 into format 2, the second turns 2 into 3, and so on.
    """

    kind: str
    migrations: tuple[Callable[[Content], Content], ...] = ()

    @property
    def number(self) -> int:
        return len(self.migrations) + 1

    def stamp(self, content: Mapping[str, Any]) -> Content:
        """Return ``content`` with the current format number as its first field."""
        return {"format": self.number, **content}

    def migrate(self, stored: Mapping[str, Any]) -> Content:
        """Return ``stored`` in the current format, and refuse a format that this release does not know."""
        number = stored.get("format")
        if number not in range(1, self.number + 1):
            raise InputError(
                f"The {self.kind} has format {number!r}, and the latest that this pvlight reads is "
                f"{self.number}. Upgrade pvlight."
            )
        content = dict(stored)
        for migration in self.migrations[int(stored["format"]) - 1 :]:
            content = migration(content)
        return content | {"format": self.number}


MODEL_CARD = Format("model card")
RECORD = Format("calibration record")
RECORD_SET = Format("checkpoint's set of records")
ONNX_MODEL = Format("ONNX model's description")
AUDIT = Format("audit")
MAP_SUMMARY = Format("map's summary")
MAP_ARRAYS = Format("map's file of arrays")
SAMPLING_FRAME = Format("map's sampling frame")
BACKDROP = Format("map's backdrop")
SURVEY = Format("map's survey")
ADAPTATION = Format("adaptation's summary")
# Format 2 adds squares, which an earlier release must not take for plots. Format 1 reads as it is.
REVIEW = Format("review", (dict,))


def known_fields(kind: type, stored: Mapping[str, Any]) -> Content:
    """Return the entries of ``stored`` that are fields of the dataclass ``kind``."""
    return {one.name: stored[one.name] for one in fields(kind) if one.name in stored}
