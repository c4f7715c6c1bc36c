"""The ONNX file that ``export`` writes: a graph, with its model card and its records in the metadata."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

from pvlight import formats
from pvlight.calibration.record import CalibrationRecord
from pvlight.checkpoints.card import CARD_KEY, ModelCard
from pvlight.errors import InputError
from pvlight.files import PathLike, open_file

INPUT, LOGITS, PROBABILITIES = "images", "logits", "probabilities"
"""The names of the graph's input, and of its output in each kind of file."""

_DESCRIPTION_KEY, _CHECKSUM_KEY = "pvlight", "pvlight_sha256"
# These are the numbers of ModelProto's fields in onnx.proto.
_GRAPH, _OPERATOR_SETS, _METADATA = 7, 8, 14


def require_onnx(*packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        raise InputError(
            f"ONNX models need {' and '.join(missing)}. Install pvlight's extra `onnx`: in its folder, run "
            '`pip install ".[onnx]"`.'
        )


@dataclass(frozen=True)
class OnnxFile:
    """The content of an exported file.

    Attributes:
        graph: The bytes of an ONNX model that maps RGB in 0..1 of shape (N, 3, H, W) to (N, 1, H, W).
        output: Whether that output holds ``LOGITS`` or ``PROBABILITIES``.
        precision: ``float32`` or ``int8``.
        probe: A small input, and the logits that it gave where the records were fitted.
        tta: The TTA mode that jobs use by default.
    """

    graph: bytes
    output: str
    precision: str
    probe: Mapping[str, str]
    card: ModelCard
    records: Mapping[str, CalibrationRecord]
    tta: str

    def serialize(self, metadata: Mapping[str, str] | None = None) -> bytes:
        """Return the bytes of the file, with further ``metadata`` for other programs."""
        import onnx

        about = {name: getattr(self, name) for name in ("output", "precision", "probe", "tta")}
        about["records"] = [record.to_dict() for record in self.records.values()]
        self.card.store(about)
        description, model = json.dumps(formats.ONNX_MODEL.stamp(about)), onnx.load_from_string(self.graph)
        own = {
            _DESCRIPTION_KEY: description,
            _CHECKSUM_KEY: _checksum(model.SerializeToString(), description),
        }
        onnx.helper.set_model_props(model, {**(metadata or {}), **own})
        return model.SerializeToString()

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a file, and refuse it unless its graph and its description are as they were written."""
        require_onnx("onnxruntime")
        from google.protobuf.message import DecodeError

        with open_file(path) as file:
            content = file.read()
        try:
            entries = [dict(_fields(entry)) for number, entry in _fields(content) if number == _METADATA]
            metadata = {entry[1].decode(): entry.get(2, b"").decode() for entry in entries}
        except (DecodeError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is truncated, damaged or not an ONNX model. Copy it again.") from error
        if (description := metadata.get(_DESCRIPTION_KEY)) is None:
            raise InputError(
                f"{path} has no description by pvlight: another program wrote it, or it is cut short. "
                "`pvlight export CHECKPOINT OUT` writes one that has."
            )
        if metadata.get(_CHECKSUM_KEY) != _checksum(content, description):
            raise InputError(
                f"{path} was edited or damaged after its export, so its calibration no longer holds. "
                "Copy or export it again."
            )
        try:
            about = formats.ONNX_MODEL.migrate(json.loads(description))
            records = {one["tta"]: CalibrationRecord.from_dict(one) for one in about["records"]}
            card = ModelCard.of({CARD_KEY: about[CARD_KEY]})
            return cls(
                content, about["output"], about["precision"], about["probe"], card, records, about["tta"]
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The description in {path} cannot be read: {error}") from error


def graph_fingerprint(model: bytes) -> str:
    """Return the SHA-256 of a model's nodes, weights and operator sets. Its metadata does not count."""
    digest = hashlib.sha256()
    for number, content in _fields(model):
        if number in (_GRAPH, _OPERATOR_SETS):
            digest.update(content)
    return digest.hexdigest()


def _checksum(model: bytes, description: str) -> str:
    return hashlib.sha256((graph_fingerprint(model) + description).encode()).hexdigest()


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """Return the number and the content of each field. The onnx package would take a second to import."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    return [(one.field_number, one.data) for one in UnknownFieldSet(Empty.FromString(message))]
