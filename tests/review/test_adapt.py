"""Adapting a model to the checked plots of its map."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
import torch

import pvlight
from pvlight import InputError, PvlightWarning
from pvlight.data.masks import IGNORE_INDEX
from pvlight.mapping.imagery import open_imagery
from pvlight.review import adapt as adapting
from pvlight.review.adapt import Score, held_out
from pvlight.training import adaptation
from tests.exporting.tracing import quickly_traced
from tests.helpers import RELEASED, TINY_CHECKPOINT, TINY_ONNX, read_json
from tests.review.town import checked

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A map by a user's own checkpoint. Its checker draws each array 0.4 m wider than the model does."""
    folder = tmp_path_factory.mktemp("project")
    image, model = (
        shutil.copy(RELEASED / "scene.tif", folder),
        shutil.copy(TINY_CHECKPOINT, folder / "my.ckpt"),
    )
    pv_map = pvlight.vectorize(image, model, out=folder / "map", tta="none")
    truth = pv_map.arrays[["geometry"]].assign(geometry=pv_map.arrays.buffer(0.4, join_style="mitre"))
    review = checked(pvlight.draw_sample(pv_map), truth)
    return SimpleNamespace(folder=folder, image=image, map=folder / "map", review=review, truth=truth)


def test_the_command_learns_what_was_corrected_and_writes_both_files(
    project, command_line, monkeypatch, tmp_path
):
    monkeypatch.setattr(adaptation, "STEPS", 12)
    monkeypatch.setattr("pvlight.exporting.convert.traced", quickly_traced)
    printed = command_line("adapt", project.map, project.review.write(tmp_path / "review"), tmp_path / "out")
    summary = read_json(tmp_path / "out/adaptation.json")
    assert summary["is_better"]
    assert f"from {summary['before']['iou']:.3f} to {summary['after']['iou']:.3f}" in printed
    assert "On other ground it can be worse" in printed

    def iou(model):
        found, true = pvlight.vectorize(project.image, model).arrays.union_all(), project.truth.union_all()
        return (found & true).area / (found | true).area

    assert iou(tmp_path / "out/model.onnx") > iou(TINY_ONNX) + 0.05
    adapted = pvlight.load_model(tmp_path / "out/best.ckpt", calibrate=True)
    assert adapted.network.fingerprint() != pvlight.load_model(TINY_CHECKPOINT).network.fingerprint()
    for name in ("best.ckpt", "model.onnx", "adaptation.json"):
        assert str(project.folder).encode() not in (tmp_path / "out" / name).read_bytes()


@pytest.mark.parametrize("gsd", [0.2, 0.1])
def test_only_checked_ground_is_labelled_and_held_out_ground_is_not_learned(project, tmp_path, gsd):
    model = pvlight.load_model(TINY_CHECKPOINT)
    model = replace(model, card=replace(model.card, gsd=gsd))
    imagery = open_imagery(pvlight.read_map(project.map), project.image)
    plots = np.array([shapely.box(20, 20, 100, 100), shapely.box(100, 20, 140, 60)])
    # The first array lies in both plots, and the second in neither.
    arrays = np.array([shapely.box(90, 30, 120, 40), shapely.box(0, 0, 10, 10)])
    train, val = adapting._TileCutter(imagery, model, arrays, tmp_path).tiles(plots[:1], plots[1:])
    for tiles, ground_px, pv_px in ((train, 80 * 80, 100), (val, 40 * 40, 200)):
        masks = np.concatenate([tile.read(gsd)[1].ravel() for tile in tiles])
        counts = (masks != IGNORE_INDEX).sum(), (masks == 1).sum()
        assert counts == pytest.approx(np.multiply([ground_px, pv_px], (0.2 / gsd) ** 2))


def test_the_result_lies_between_the_earlier_weights_and_the_tuned_ones(roofs, monkeypatch):
    def add_one(trainer, module, loader):
        for parameter in module.parameters():
            parameter.data += 1

    monkeypatch.setattr(adaptation.Trainer, "fit", add_one)
    model = pvlight.load_model(TINY_CHECKPOINT)
    tiles = adapting.load_splits(adapting.DataSet(roofs), ["val"])["val"][:1]
    tuned = adaptation.fine_tuned(model, tiles).network.module
    for new, old in zip(
        tuned.parameters(), pvlight.load_segmenter(TINY_CHECKPOINT).parameters(), strict=True
    ):
        torch.testing.assert_close(new, old + adaptation.TUNED_SHARE)
    assert model.network.fingerprint() == pvlight.load_model(TINY_CHECKPOINT).network.fingerprint()


def test_a_quarter_of_each_kind_of_plot_is_held_out_and_no_array_is_on_both_sides():
    plots = np.array([shapely.box(100 * n, 0, 100 * n + 100, 100) for n in range(24)])
    # Each of eight arrays lies in two plots, and is cut at their edge. The last eight plots have none.
    halves = [(200 * n + x, 200 * n + x + 10, 10 + n) for n in range(8) for x in (90, 100)]
    is_held_out = held_out(plots, np.array([shapely.box(left, 0, right, top) for left, right, top in halves]))
    assert (is_held_out[:16:2] == is_held_out[1:16:2]).all()
    assert (is_held_out[:16].sum(), is_held_out[16:].sum()) == (4, 2)


@pytest.mark.parametrize("arrays", [[], [shapely.box(90, 10, 110, 20)]], ids=["none", "one"])
def test_plots_with_too_little_pv_are_refused(arrays):
    plots = np.array([shapely.box(100 * n, 0, 100 * n + 100, 100) for n in range(8)])
    with pytest.raises(InputError, match=f"PV in {len(arrays)} place"):
        held_out(plots, np.array(arrays, dtype=object))


@pytest.mark.parametrize("after", [Score(0.705, 20, 22), Score(0.6, 22, 22), Score(0.9, 17, 22)])
def test_a_result_that_is_no_better_or_has_forgotten_arrays_says_so(after):
    with pytest.warns(PvlightWarning, match=f"no better.* from 20 to {after.arrays_found} of 22"):
        adapting._report(Score(0.7, 20, 22), after)


def test_a_model_that_is_gone_replaced_or_exported_is_asked_for_by_name(project, tmp_path):
    moved = shutil.copytree(project.map, tmp_path / "map")
    with pytest.raises(InputError, match=r"my\.ckpt.*--checkpoint"):
        pvlight.adapt(moved, project.review, tmp_path / "out", project.image)
    shutil.copy(RELEASED / "run/last.ckpt", tmp_path / "my.ckpt")
    with pytest.raises(InputError, match=r"my\.ckpt.*--checkpoint"):
        pvlight.adapt(moved, project.review, tmp_path / "out", project.image)
    with pytest.raises(InputError, match="ONNX model cannot be trained"):
        pvlight.adapt(moved, project.review, tmp_path / "out", project.image, model=TINY_ONNX)
    assert not (tmp_path / "out").exists()


def test_it_does_not_replace_the_checkpoint_that_it_starts_from(project, tmp_path):
    start = shutil.copy(TINY_CHECKPOINT, tmp_path)
    with pytest.raises(InputError, match="replace the input"):
        pvlight.adapt(project.map, project.review, tmp_path, model=start)
