"""The description inside an ONNX file, against the onnx package's own reading of it."""

import hashlib
from dataclasses import replace

import onnx

from pvlight.checkpoints.onnx_file import OnnxFile, graph_fingerprint
from tests.helpers import TINY_ONNX


def test_a_released_file_has_the_fingerprint_that_its_records_name():
    stored = OnnxFile.read(TINY_ONNX)
    assert {record.fingerprint for record in stored.records.values()} == {graph_fingerprint(stored.graph)}


def test_writing_changes_only_the_metadata(tmp_path):
    stored = OnnxFile.read(TINY_ONNX)
    (tmp_path / "a.onnx").write_bytes(stored.serialize({"model_type": "Süd"}))
    for tta, record in OnnxFile.read(tmp_path / "a.onnx").records.items():
        assert replace(record, groups=[]) == replace(stored.records[tta], groups=[])

    before, after = onnx.load(TINY_ONNX), onnx.load(tmp_path / "a.onnx")
    assert {entry.key: entry.value for entry in after.metadata_props}["model_type"] == "Süd"
    for model in (before, after):
        model.ClearField("metadata_props")
    assert after == before
    content = b"".join(part.SerializeToString() for part in (after.graph, *after.opset_import))
    assert graph_fingerprint(stored.graph) == hashlib.sha256(content).hexdigest()
