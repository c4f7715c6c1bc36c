import multiprocessing
import pickle
import subprocess
import sys
import warnings
from base64 import b64decode, b64encode
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import pvlight
from pvlight import InputError, PvlightWarning
from tests.helpers import FLAT_400_FLAGS, RELEASED, TINY_CHECKPOINT, TINY_ONNX, read_json

SCENE = RELEASED / "scene.tif"
PROVIDERS = ["CUDAExecutionProvider", "CPUExecutionProvider"]
pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")


@pytest.mark.parametrize(("tta", "threads"), [("d4", "1"), ("adaptive", "3")])
def test_the_exported_model_gives_the_checkpoints_arrays(monkeypatch, tta, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    ours, torchs = (
        pvlight.vectorize(SCENE, model, tta=tta, precision=32, block_size=128, device="cpu")
        for model in (TINY_ONNX, TINY_CHECKPOINT)
    )
    assert len(ours.arrays) == 5
    for field in ("area_m2", "existence_probability"):
        assert ours.arrays[field].tolist() == pytest.approx(torchs.arrays[field].tolist(), rel=1e-3)
    assert ours.summary["warnings"] == torchs.summary["warnings"]


def test_the_command_loads_no_torch_and_nothing_else_that_is_slow_also_with_dask(tmp_path):
    script = "import sys; from pvlight.cli import main; main(); print(*sys.modules)"
    command = ["vectorize", SCENE, tmp_path, "--checkpoint", TINY_ONNX, "--workers", "1", *FLAT_400_FLAGS]
    modules = subprocess.run(
        [sys.executable, "-c", script, *command], capture_output=True, text=True, check=True
    )
    slow = {"torch", "onnx", "matplotlib", "scipy.optimize", "scipy.spatial"}
    assert not slow & set(modules.stdout.split())
    assert read_json(tmp_path / "summary.json")["kwp"] == read_json(RELEASED / "map/summary.json")["kwp"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_model_that_was_used_works_in_a_forked_process_and_as_a_copy(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "auto")
    model, rgb = pvlight.load_model(TINY_ONNX), np.zeros((3, 70, 90), np.uint8)
    assert np.array_equal(model.probabilities(rgb), pickle.loads(pickle.dumps(model)).probabilities(rgb))
    child = multiprocessing.get_context("fork").Process(target=model.probabilities, args=[rgb], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def changed_weight(model):
    weight = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    weight.raw_data = bytes(4) + weight.raw_data[4:]


def changed_resolution(model):
    entry = next(entry for entry in model.metadata_props if entry.key == "pvlight")
    entry.value = entry.value.replace('"gsd": 0.2', '"gsd": 0.3')


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (changed_weight, "edited or damaged"),
        (changed_resolution, "edited or damaged"),
        (lambda model: model.ClearField("metadata_props"), "another program"),
    ],
)
def test_an_edited_or_foreign_file_gets_one_line(refused, tmp_path, change, message):
    change(model := onnx.load(TINY_ONNX))
    onnx.save(model, tmp_path / "a.onnx")
    assert message in refused("vectorize", SCENE, tmp_path / "out", "--checkpoint", tmp_path / "a.onnx")


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", b"\x70\x01", TINY_ONNX.read_bytes()[:50_000], TINY_CHECKPOINT.read_bytes()],
    ids=len,
)
def test_a_damaged_file_gets_one_line(tmp_path, content):
    (tmp_path / "a.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"truncated|cut short"):
        pvlight.load_model(tmp_path / "a.onnx")


def test_a_file_that_was_saved_again_with_a_note_still_opens(tmp_path):
    model = onnx.load(TINY_ONNX)
    model.metadata_props.add(key="owner", value="Stadtwerke")
    onnx.save(model, tmp_path / "A.ONNX")
    assert pvlight.load_model(tmp_path / "A.ONNX").record == pvlight.load_model(TINY_ONNX).record


def test_what_needs_torch_or_another_provider_says_so(tmp_path):
    model = pvlight.load_model(TINY_ONNX)
    for mistake, message in [
        (lambda: pvlight.load_segmenter(TINY_ONNX), "Give its checkpoint"),
        (lambda: pvlight.load_model(TINY_ONNX, device="azure"), "Use --device"),
        (lambda: model.save(tmp_path / "a.ckpt"), r"end in \.onnx"),
        (lambda: pvlight.load_model(TINY_CHECKPOINT).save(tmp_path / "a.onnx"), r"pvlight\.export"),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()
    with pytest.warns(PvlightWarning, match="--precision is not used"):
        pvlight.load_model(TINY_ONNX, precision="bf16")


def test_other_logits_than_those_calibrated_warn_until_the_model_is_calibrated_here(roofs, tmp_path):
    model = pvlight.load_model(TINY_ONNX)
    assert model.predictor.backend.drift is None
    logits = np.frombuffer(b64decode(model.network.probe["logits"]), "<f4") + np.float32(0.3)
    network = replace(model.network, probe=model.network.probe | {"logits": b64encode(logits).decode()})
    replace(model, network=network).save(elsewhere := tmp_path / "elsewhere.onnx")
    for job in (
        lambda: pvlight.vectorize(SCENE, elsewhere, tta="none"),
        lambda: pvlight.evaluate(roofs, elsewhere, tta="none"),
        lambda: pvlight.export(elsewhere, tmp_path),
    ):
        with pytest.warns(PvlightWarning, match="differ by 0.3 on average"):
            assert "other logits" in str(job().summary["warnings"])

    pvlight.calibrate(roofs, elsewhere, tta="none").write(tmp_path)
    here = pvlight.load_model(tmp_path / "calibrated.onnx")
    assert here.predictor.backend.drift is None
    assert list(here.records) == ["none"]  # The record of d4 belonged to the other machine's logits.


@pytest.mark.parametrize(("model", "is_named"), [(TINY_CHECKPOINT, True), (TINY_ONNX, False)])
def test_a_dry_run_of_torch_on_the_cpu_names_export(model, is_named):
    assert ("pvlight export" in str(pvlight.vectorize(SCENE, model, device="cpu", dry_run=True))) == is_named


def test_evaluate_scores_the_precision_that_vectorize_uses(roofs, monkeypatch):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)
    model = pvlight.load_model(TINY_CHECKPOINT, tta="none", device="cpu")
    assert (
        pvlight.evaluate(roofs, model).summary["precision"] == model.predictor.backend.precision == "bfloat16"
    )


@pytest.mark.parametrize("has_libraries", [True, False])
def test_cudas_libraries_are_loaded_before_the_session_and_a_fallback_is_named(monkeypatch, has_libraries):
    class Session(onnxruntime.InferenceSession):
        """Like onnxruntime-gpu's, it starts on the CPU unless CUDA's libraries are loaded by now."""

        def __init__(self, graph, options, providers):
            super().__init__(graph, options, ["CPUExecutionProvider"])
            self.started = providers if any(loaded) else ["CPUExecutionProvider"]

        def get_providers(self):
            return self.started

    loaded = []
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: PROVIDERS)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: loaded.append(has_libraries))
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    with warnings.catch_warnings(record=True, action="always") as issued:
        device = pvlight.load_model(TINY_ONNX).predictor.backend.device
    is_named = any("cuda is passed over" in str(one.message) for one in issued)
    assert (device, is_named) == (("cuda", False) if has_libraries else ("cpu", True))
