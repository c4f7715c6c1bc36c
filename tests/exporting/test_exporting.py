import json
import logging
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from scipy.special import expit

import pvlight
from pvlight import InputError, NotCalibratedError, PvlightWarning
from pvlight.checkpoints.card import BUILTIN_ONNX, Architecture
from pvlight.data.dataset import DataSet, load_splits
from pvlight.data.synthetic import village
from pvlight.exporting import convert as converting
from pvlight.exporting import export as exporting
from pvlight.exporting.quantize import _rounded, for_integer_kernels, quantized_network
from pvlight.models.segmenter import Segmenter
from tests.helpers import IMAGENET, RELEASED, TINY_CHECKPOINT, TINY_ONNX, fake_model

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")


def run(graph, images):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return session.run(None, {"images": images})[0]


def images_of(count, height, width):
    return np.random.default_rng(0).random((count, 3, height, width), np.float32)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A U-Net with a 7 × 7 stem and two channels, and its export."""
    torch.manual_seed(0)
    architecture = Architecture(
        "unet", "tu-resnet18", 16, [1, 2, 3], **IMAGENET, classes=2, decoder_channels=[8] * 3
    )
    model = fake_model(Segmenter(architecture).eval())
    torch.nn.init.uniform_(model.network.module.network.segmentation_head[0].bias, -0.1, 0.1)
    model = replace(model, card=replace(model.card, architecture=architecture))
    handlers = list(logging.getLogger().handlers)
    exported = pvlight.export(model, tmp_path_factory.mktemp("export"), method="platt")
    assert logging.getLogger().handlers == handlers
    return model, exported


def test_the_graph_gives_torchs_logits_for_any_batch_and_size_and_so_do_its_integer_layers(converted):
    model, exported = converted
    graph = onnx.load(exported.path)
    onnx.checker.check_model(graph, full_check=True)
    rewritten = for_integer_kernels(graph, model.card.architecture)
    operators = {node.op_type for node in rewritten.graph.node}
    assert {"SpaceToDepth", "Tile", "DepthToSpace"} <= operators
    assert "Resize" not in operators
    for shape in [(1, 5, 3), (4, 64, 64), (2, 97, 130)]:
        expected = model.network.module(torch.from_numpy(images_of(*shape))).detach().numpy()
        for one in (graph, rewritten):
            np.testing.assert_allclose(run(one, images_of(*shape)), expected, atol=1e-4)


def test_the_file_holds_the_card_and_the_records_and_nothing_of_this_machine(converted):
    model, exported = converted
    loaded = pvlight.load_model(exported.path)
    assert (loaded.card, loaded.tta, loaded.record.method, loaded.threshold) == (
        model.card,
        "d4",
        "platt",
        0.25,
    )
    assert pvlight.load_calibration(exported.path).methods == model.records["none"].methods
    assert loaded.record.fingerprint == loaded.network.fingerprint() != model.record.fingerprint
    assert b"site-packages" not in exported.path.read_bytes()


@pytest.mark.parametrize("shared", ["bias", "weight"])
def test_int8_keeps_the_logit_of_two_channels_that_have_much_in_common(converted, roofs, shared):
    model, exported = converted
    graph = onnx.load(exported.path)
    (tensor,) = (one for one in graph.graph.initializer if one.name.endswith(f"head.0.{shared}"))
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) + 20, tensor.name))
    network = replace(exported.model.network, graph=graph.SerializeToString())
    tiles = load_splits(DataSet(roofs), ["val"])["val"][:2]
    images = tiles[0].read(None)[0][None] / np.float32(255)
    expected = model.network.module(torch.from_numpy(images)).detach().numpy()[:, 0]
    logits = quantized_network(network, exported.model, tiles).start("cpu", "auto")(images)
    assert np.abs(logits - expected).mean() < 0.02 * np.ptp(expected)


def test_a_graph_that_differs_from_torch_is_not_written(converted, monkeypatch, tmp_path):
    monkeypatch.setattr(exporting, "to_graph", lambda *_: onnx.load(TINY_ONNX))
    with pytest.raises(InputError, match="does not give torch's logits"):
        pvlight.export(converted[0], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("shape", [(2, 2), (7, 11), (12, 30)])
def test_the_exported_pooling_is_adaptive_average_pooling(shape):
    features = torch.rand(2, 3, *shape)
    torch.testing.assert_close(converting._AveragePool(6)(features), torch.nn.AdaptiveAvgPool2d(6)(features))


def test_pspnet_pools_rightly_at_another_size_than_it_was_traced_with():
    architecture = Architecture("pspnet", "tu-resnet18", 16, [1, 2, 3], **IMAGENET)
    network, images = Segmenter(architecture).eval(), images_of(1, 40, 104)
    expected = network(torch.from_numpy(images)).detach().numpy()
    np.testing.assert_allclose(run(converting.to_graph(network, architecture), images), expected, atol=1e-4)


def test_rounded_weights_lie_on_the_quantizers_steps_and_keep_each_kernels_sum():
    weight = np.random.default_rng(0).normal(size=(4, 50, 3, 3)).astype(np.float32)
    step = np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / 64
    steps = _rounded(weight) / step
    np.testing.assert_allclose(steps, steps.round(), atol=1e-4)
    assert np.abs(steps).max(axis=(1, 2, 3)) == pytest.approx([64] * 4)
    assert np.abs(steps - weight / step).max() < 1
    assert np.abs((steps - weight / step).sum(axis=(2, 3))).max() <= 0.501


def test_int8_is_calibrated_anew_in_every_mode_and_scored_beside_float(roofs, tmp_path):
    source = pvlight.calibrate(roofs, TINY_ONNX, tta="flips", method="platt").model
    exported = pvlight.export(source, tmp_path, int8=True, data=roofs)
    model, figures = pvlight.load_model(exported.path), exported.summary["val"]
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(exported.path).graph.node}
    assert (model.tta, model.record.method, set(model.records)) == ("flips", "platt", {"none", "flips", "d4"})
    for tta, record in model.records.items():
        assert record.fingerprint == model.network.fingerprint()
        assert record.temperature != source.records[tta].temperature
    for name, one in (("int8", model), ("float32", source)):
        audit = pvlight.evaluate(roofs, one, split="val", threshold="max-iou").summary
        assert audit["precision"] == name
        assert figures[name]["iou"] == pytest.approx(audit["threshold"]["iou"])
        assert figures[name]["ece"] == pytest.approx(audit["methods"]["platt"]["ece"])
    assert figures["int8"]["iou"] > 0.7
    assert f"{figures['int8']['ece']:.3%}" in str(exported)
    with pytest.raises(InputError, match="already quantized"):
        pvlight.export(model, tmp_path / "again", int8=True, data=roofs)


@pytest.mark.parametrize(("iou", "warnings"), [(0.795, 0), (0.785, 1)])
def test_a_loss_of_over_a_hundredth_in_iou_warns(iou, warnings):
    assert len(exporting._quantizing_cautions({"float32": {"iou": 0.8}, "int8": {"iou": iou}})) == warnings


def test_the_file_for_other_programs_gives_the_probabilities_of_one_view(command_line, refused, tmp_path):
    printed = command_line("export", TINY_ONNX, tmp_path, "--probabilities", "--method", "platt")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = np.stack([village(64, 64, np.random.default_rng(seed)).rgb for seed in range(3)]) / np.float32(
        255
    )
    fit = pvlight.load_calibration(TINY_CHECKPOINT, "none").methods["platt"]
    logits = pvlight.load_segmenter(TINY_CHECKPOINT)(torch.from_numpy(images)).detach().numpy()
    expected = expit(fit.parameters["a"] * logits + fit.parameters["b"])
    np.testing.assert_allclose(session.run(None, {"images": images})[0], expected, atol=1e-4)

    # Deepness needs sizes that are numbers, and reads each of these entries as JSON.
    assert [end.shape for end in (*session.get_inputs(), *session.get_outputs())] == [
        ["batch", 3, 64, 64],
        ["batch", 1, 64, 64],
    ]
    metadata = session.get_modelmeta().custom_metadata_map
    wanted = {
        "model_type": "Segmentor",
        "class_names": {"0": "background", "1": "PV"},
        "resolution": 20,
        "tile_size": 64,
        "seg_thresh": fit.thresholds["max-iou"],
    }
    assert {key: json.loads(metadata[key]) for key in wanted} == wanted
    assert f"{wanted['seg_thresh']:g}" in printed
    assert "--probabilities" in refused("evaluate", tmp_path, tmp_path / "model.onnx", tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--int8"], "--data DATA"),
        (["--data", "tiles"], "--int8"),
        (["--int8", "--data", "nowhere"], "nowhere"),
        (["--threshold", 0.3], "to vectorize"),
        (["--method", "auto"], "calibrate"),
        (["--probabilities", "--gsd", 0.05], "--data"),
    ],
)
def test_flags_that_do_not_go_together_are_refused_before_any_work(refused, tmp_path, flags, message):
    assert message in refused("export", TINY_ONNX, tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_an_export_does_not_replace_its_input_or_state_raw_probabilities(tmp_path):
    with pytest.raises(InputError, match="replace the input"):
        pvlight.export(pvlight.export(TINY_ONNX, tmp_path).path, tmp_path, probabilities=True)
    with pytest.raises(NotCalibratedError, match="never validated"):
        pvlight.export(fake_model(modes=()), tmp_path, probabilities=True)
    with pytest.raises(InputError, match="folder"):
        pvlight.export(TINY_ONNX, tmp_path / "new.onnx")


def test_a_second_export_keeps_the_first(tmp_path):
    first = pvlight.export(TINY_ONNX, tmp_path).path.read_bytes()
    second = pvlight.export(TINY_ONNX, tmp_path, method="platt")
    assert (tmp_path / "model.1.onnx").read_bytes() == first != second.path.read_bytes()
    assert "model.1.onnx" in second.summary["warnings"][-1]


@pytest.mark.parametrize("source", [BUILTIN_ONNX, RELEASED.with_name("release-2") / "onnx/int8.onnx"])
def test_the_file_for_other_programs_holds_only_what_an_old_runtime_knows(tmp_path, source):
    graph = onnx.load(pvlight.export(source, tmp_path, probabilities=True).path)
    assert graph.ir_version == 8
    assert [(one.domain, one.version) for one in graph.opset_import] == [("", 18)]
    onnx.checker.check_model(graph)  # It refuses an operator or an attribute of a later set.
    model = pvlight.load_model(source, tta="none")
    rgb = village(model.tile_size, model.tile_size, np.random.default_rng(0)).rgb
    assert np.abs(run(graph, rgb[None] / np.float32(255))[0, 0] - model.probabilities(rgb)).mean() < 1e-3


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_written_out_exactly(approximate):
    graph = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 20]>
        gelu (float[N] images) => (float[N] y) {{ y = Gelu <approximate = "{approximate}"> (images) }}"""
    )
    values = torch.linspace(-6, 6, 101)
    expected = torch.nn.functional.gelu(values, approximate=approximate)
    np.testing.assert_allclose(run(converting._for_old_runtimes(graph), values.numpy()), expected, atol=1e-5)


def test_the_result_describes_the_file_and_not_the_options_that_it_does_not_hold(tmp_path):
    with pytest.warns(PvlightWarning, match="own threshold is 0.62"):
        exported = pvlight.export(pvlight.load_model(TINY_ONNX, threshold=0.2), tmp_path)
    assert exported.summary["threshold"] == exported.model.threshold == 0.62
