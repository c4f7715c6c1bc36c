"""The ONNX file that ``export`` writes: a graph, with its model card and its records in the metadata."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError

from pvlight import formats
from pvlight.calibration.record import CalibrationRecord
from pvlight.checkpoints.card import CARD_KEY, ModelCard
from pvlight.checkpoints.groups import stored_record
from pvlight.errors import InputError
from pvlight.files import PathLike, open_file

INPUT, LOGITS, PROBABILITIES = "images", "logits", "probabilities"
"""The names of the graph's input, and of its output in each kind of file."""

_DESCRIPTION_KEY = "pvlight"
_CHECKSUM_KEY = "pvlight_sha256"
# The three fields of onnx.proto's ModelProto that are needed here. protobuf carries all others along, and
# leaves the graph as bytes. Importing the onnx package for its schema would add 0.7 s to every map.
_SCHEMA = """
name: "envelope.proto" package: "pvlight" syntax: "proto3"
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_STRING }
}
message_type {
  name: "Model"
  field { name: "graph" number: 7 type: TYPE_BYTES }
  field { name: "opset_import" number: 8 type: TYPE_BYTES label: LABEL_REPEATED }
  field { name: "metadata_props" number: 14 type: TYPE_MESSAGE type_name: "Entry" label: LABEL_REPEATED }
}
"""
_ModelProto: Any = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())]
)["pvlight.Model"]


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
        about = {name: getattr(self, name) for name in ("output", "precision", "probe", "tta")}
        about["records"] = [stored_record(record) for record in self.records.values()]
        self.card.store(about)
        description = json.dumps(formats.ONNX_MODEL.stamp(about))
        model = _ModelProto.FromString(self.graph)
        own = {_DESCRIPTION_KEY: description, _CHECKSUM_KEY: _checksum(model, description)}
        model.ClearField("metadata_props")
        for key, value in {**(metadata or {}), **own}.items():
            model.metadata_props.add(key=key, value=value)
        return model.SerializeToString()

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a file, and refuse it unless its graph and its description are as they were written."""
        with open_file(path) as file:
            content = file.read()
        try:
            model = _ModelProto.FromString(content)
        except DecodeError as error:
            raise InputError(f"{path} is truncated, damaged or not an ONNX model. Copy it again.") from error
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        description = metadata.get(_DESCRIPTION_KEY)
        if description is None:
            raise InputError(
                f"{path} has no description by pvlight: another program wrote it, or it is cut short. "
                "`pvlight export CHECKPOINT OUT` writes one that has."
            )
        if metadata.get(_CHECKSUM_KEY) != _checksum(model, description):
            raise InputError(
                f"{path} was edited or damaged after its export, so its calibration no longer holds. "
                "Copy or export it again."
            )
        try:
            about = formats.ONNX_MODEL.migrate(json.loads(description))
            records = {one["tta"] or "none": CalibrationRecord.from_dict(one) for one in about["records"]}
            card = ModelCard.of({CARD_KEY: about[CARD_KEY]})
            return cls(
                content, about["output"], about["precision"], about["probe"], card, records, about["tta"]
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The description in {path} cannot be read: {error}") from error


def graph_fingerprint(model: bytes) -> str:
    """Return the SHA-256 of a model's nodes, weights and operator sets. Its metadata does not count."""
    return _fingerprint(_ModelProto.FromString(model))


def _fingerprint(model: Any) -> str:
    digest = hashlib.sha256(model.graph)
    for operator_set in model.opset_import:
        digest.update(operator_set)
    return digest.hexdigest()


def _checksum(model: Any, description: str) -> str:
    return hashlib.sha256((_fingerprint(model) + description).encode()).hexdigest()
