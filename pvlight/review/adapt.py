"""From a map's checked plots to a better model.

The plots are cut into labelled tiles, in which all ground that nobody checked is ignored. Three quarters of
the plots fine-tune the model. The others calibrate the result, and say whether it is any better.
"""

import json
import logging
import math
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from shapely import Geometry

from pvlight import formats
from pvlight.audit.arrays import ArrayMatcher, Matched
from pvlight.audit.audit import fit_to_tiles
from pvlight.audit.predictions import Predictions, predict_tiles
from pvlight.calibration.scores import points
from pvlight.checkpoints.card import BUILTIN, weights_path
from pvlight.data.dataset import DataSet, Tile, check_both_classes, load_splits
from pvlight.data.layout import MANIFEST
from pvlight.data.masks import IGNORE_INDEX
from pvlight.errors import InputError, issued_warnings, library_call, warn, warn_each
from pvlight.exporting.export import FILE, fastest_onnx
from pvlight.files import PathLike, file_sha256, write_json
from pvlight.folders import check_out, result_folder
from pvlight.geo.raster import burn, write_raster
from pvlight.geo.vectors import Polygons
from pvlight.geo.windows import Window, box_of, window_at
from pvlight.inference.blender import mirror_into_nodata
from pvlight.inference.model import Model, as_model
from pvlight.inventory.pvmap import PVMap
from pvlight.mapping.blocks import Images
from pvlight.mapping.imagery import Imagery, open_imagery
from pvlight.review.review import Review, checked_ground, sampled_map
from pvlight.training.adaptation import fine_tuned
from pvlight.training.run_folder import BEST

log = logging.getLogger(__name__)

SUMMARY = "adaptation.json"
MAX_PLOTS = 400
"""A few minutes of training cannot use more plots, and each one that is held out takes time to predict."""
_HELD_OUT_EVERY = 4
# The new threshold is fitted to the very plots that judge it, which alone gives about this much IoU.
_LEAST_GAIN = 0.01
# An array near the threshold comes and goes by chance, so one array, or this share of them, may be lost.
_LOST_BY_CHANCE = 0.05


@dataclass(frozen=True)
class Score:
    """A model's IoU on the held-out plots, and how many of their arrays it finds."""

    iou: float
    arrays_found: int
    arrays: int

    @classmethod
    def of(cls, model: Model, predictions: Predictions, matched: Matched) -> Self:
        (point,) = points(predictions.totals[model.tta].scaled(model.scaling), [model.threshold])
        return cls(point.iou, int(matched.labelled["is_found"].sum()), len(matched.labelled))

    def is_better_than(self, other: Self) -> bool:
        lost = other.arrays_found - self.arrays_found
        return self.iou >= other.iou + _LEAST_GAIN and lost <= max(1, _LOST_BY_CHANCE * self.arrays)


@library_call()
def adapt(
    pv_map: PVMap | PathLike,
    review: Review | PathLike,
    out: PathLike,
    imagery: Images | None = None,
    *,
    model: Model | PathLike | None = None,
    device: str = "auto",
    trust_checkpoint: bool = False,
) -> Model:
    """Fine-tune the model of a map on its checked plots, in about five minutes.

    A quarter of the plots is held out. The result is calibrated on those, and compared there with the model
    that it started from. If it is no better, a warning says so.

    Args:
        pv_map: A map that `vectorize` made, or its folder.
        review: The review of its sample, or the review's file or folder. Only checked plots are used.
        out: The folder for `best.ckpt`, for its export `model.onnx`, and for the figures in
            `adaptation.json`.
        imagery: The map's imagery, if it does not lie beside the map or in the working folder.
        model: The checkpoint to start from. By default it is the one that made the map.
        device: As for `load_model`.
        trust_checkpoint: Also open a file that holds pickled objects, which can run code.

    Returns:
        The model of `best.ckpt`. On a CPU, `model.onnx` maps faster.

    Examples:
        >>> import pvlight
        >>> better = pvlight.adapt("map", "review", "adapted")  # doctest: +SKIP
        >>> pvlight.vectorize("ortho.tif", better)  # doctest: +SKIP
    """
    pv_map, _ = sampled_map(pv_map)
    plots, arrays = checked_ground(pv_map, review)
    start = _starting_model(pv_map, model, device, trust_checkpoint)
    check_out(out, [BEST, FILE, SUMMARY], [start.path])
    source = open_imagery(pv_map, imagery)
    plots = plots[:: max(1, math.ceil(len(plots) / MAX_PLOTS))]
    is_held_out = held_out(plots, arrays)

    with tempfile.TemporaryDirectory(prefix="pvlight-") as scratch:
        cutter = _TileCutter(source, start, arrays, Path(scratch))
        train, val = cutter.tiles(plots[~is_held_out], plots[is_held_out])
        log.info("Learning from %d plots, and holding out %d.", (~is_held_out).sum(), is_held_out.sum())
        before = _score(start, val)
        adapted, after = _calibrated(fine_tuned(start, train), val)
        exported = fastest_onnx(adapted, after.iou, train, val)

    warn_each(adapted.cautions())
    _report(before, after)
    summary = {
        "is_better": after.is_better_than(before),
        "before": asdict(before),
        "after": asdict(after),
        "plots": len(plots),
        "held_out_plots": int(is_held_out.sum()),
        "started_from_sha256": start.sha256,
        "onnx_precision": exported.network.precision,
        "warnings": issued_warnings(),
    }
    with result_folder(out, "adaptation", keep=True, inputs=[start.path]) as stage:
        adapted.save(stage / BEST)
        exported.save(stage / FILE)
        write_json(stage / SUMMARY, formats.ADAPTATION.stamp(summary))
    return as_model(Path(out, BEST), device=device)


def held_out(plots: Polygons, arrays: Polygons) -> NDArray[np.bool_]:
    """Choose every fourth plot by its area of PV. Plots that share an array stay on one side."""
    whole_arrays = shapely.get_parts(shapely.union_all(shapely.buffer(arrays, 1)))
    array, plot = shapely.STRtree(plots).query(whole_arrays, predicate="intersects")
    holds = coo_array((np.ones(len(plot)), (plot, array)), (len(plots), len(whole_arrays))).tocsr()
    count, places = connected_components(holds @ holds.T, directed=False)

    array, plot = shapely.STRtree(plots).query(arrays, predicate="intersects")
    pv_px = np.bincount(places[plot], shapely.area(shapely.intersection(plots[plot], arrays[array])), count)
    with_pv = int((pv_px >= 1).sum())
    if with_pv < 2:
        raise InputError(
            f"The checked plots hold PV in {with_pv} place(s), and adapting needs one to learn from and "
            "another to judge by. Check more plots, and save them."
        )
    first = min(_HELD_OUT_EVERY, with_pv) - 1
    return np.isin(places, np.argsort(-pv_px, kind="stable")[first::_HELD_OUT_EVERY])


def _starting_model(pv_map: PVMap, given: Model | PathLike | None, device: str, trust: bool) -> Model:
    """Open the weights to start from. A model that states no resolution works at the map's."""
    chosen = _model_of(pv_map) if given is None else given
    model = as_model(
        chosen if isinstance(chosen, Model) else weights_path(chosen), device=device, trust_checkpoint=trust
    )
    if model.is_onnx:
        raise InputError(
            "An ONNX model cannot be trained. Give the checkpoint that it was exported from, with "
            "--checkpoint FILE (in Python, model=)."
        )
    assert pv_map.frame
    gsd = model.gsd or math.sqrt(pv_map.frame.grid.pixel_m2)
    return replace(model, card=replace(model.card, gsd=gsd, tile_size=model.tile_size))


def _model_of(pv_map: PVMap) -> PathLike:
    """Return the file that made the map. For a map from a mask, the built-in model stands in."""
    sha256, name = pv_map.summary["checkpoint_sha256"], pv_map.summary.get("model")
    if pv_map.summary["builtin_model"] or not sha256:
        return BUILTIN
    path = pv_map.find_input(name) if name else None
    if path is None or file_sha256(path) != sha256:
        raise InputError(
            f"The model that made this map{f', {name},' if name else ''} is not beside it or in the working "
            "folder. Give its checkpoint with --checkpoint FILE (in Python, model=)."
        )
    return path


class _TileCutter:
    """Writes tiles at a model's resolution into ``folder``. Shapes are in the pixels of the map's grid."""

    def __init__(self, imagery: Imagery, model: Model, arrays: Polygons, folder: Path) -> None:
        assert model.gsd
        self._imagery, self._gsd, self._folder = imagery, model.gsd, folder
        self._arrays = shapely.STRtree(arrays)
        grid_gsd = math.sqrt(imagery.grid.pixel_m2)
        self._scale = 1.0 if math.isclose(grid_gsd, model.gsd, rel_tol=0.02) else grid_gsd / model.gsd
        self._side = round(model.tile_size / self._scale)
        self._rows: list[dict[str, object]] = []

    def tiles(self, train_plots: Polygons, val_plots: Polygons) -> tuple[list[Tile], list[Tile]]:
        """Return a grid of tiles over the first plots, and a tile around each of the others."""
        ground = shapely.union_all(train_plots)
        for window in self._grid_over(train_plots):
            self._write("train", window, ground)
        for plot in val_plots:
            self._write("val", self._window_around(plot), plot)
        (self._folder / MANIFEST).write_text("\n".join(map(json.dumps, self._rows)))
        splits = load_splits(DataSet(self._folder, positive_values=[1]), ["train", "val"])
        for split, tiles in splits.items():
            check_both_classes(split, tiles)
        return splits["train"], splits["val"]

    def _grid_over(self, plots: Polygons) -> Iterator[Window]:
        side = self._side
        cells: set[tuple[int, int]] = set()
        for left, top, right, bottom in (shapely.bounds(plots) // side).astype(int).tolist():
            cells.update(product(range(top, bottom + 1), range(left, right + 1)))
        return (window_at(row * side, column * side, (side, side)) for row, column in sorted(cells))

    def _window_around(self, plot: Geometry) -> Window:
        left, top, right, bottom = plot.bounds
        height, width = (max(self._side, round(length)) for length in (bottom - top, right - left))
        return window_at(
            round((top + bottom - height) / 2), round((left + right - width) / 2), (height, width)
        )

    def _write(self, split: str, window: Window, ground: Geometry) -> None:
        """Write the window's image, and a mask that is labelled only on ``ground``."""
        rgb, valid = self._imagery.read(window, self._scale)
        arrays = self._arrays.geometries[self._arrays.query(box_of(window))]
        is_checked = valid & self._burned(ground, window, valid.shape)
        if not is_checked.any():
            return
        is_pv = self._burned(shapely.GeometryCollection(list(arrays)), window, valid.shape)
        mask = np.where(is_checked, is_pv, np.uint8(IGNORE_INDEX))
        files = {kind: f"{kind}{len(self._rows)}.tif" for kind in ("image", "mask")}
        write_raster(self._folder / files["image"], mirror_into_nodata(rgb, valid), self._imagery.synthetic)
        write_raster(self._folder / files["mask"], mask[None], self._imagery.synthetic)
        self._rows.append({**files, "split": split, "gsd_m": self._gsd})

    def _burned(self, area: Geometry, window: Window, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        corner = window[1].start, window[0].start
        in_tile = shapely.transform(area, lambda xy: (xy - corner) * self._scale)
        return burn(in_tile, window_at(0, 0, (shape[0], shape[1])))


def _score(model: Model, tiles: list[Tile]) -> Score:
    matcher = ArrayMatcher(model)
    predictions = predict_tiles(model, tiles, [model.tta], {model.tta: matcher})
    return Score.of(model, predictions, matcher.matched())


def _calibrated(model: Model, tiles: list[Tile]) -> tuple[Model, Score]:
    """Calibrate for eight views. Crops on PV were drawn far more often than PV occurs, which needs a bias."""
    options = replace(model.options, tta="d4", precision="32", method=None, threshold=None, calibrate=None)
    fitted, predictions, matched = fit_to_tiles(replace(model, options=options), tiles, "platt")
    return fitted, Score.of(fitted, predictions, matched)


def _report(before: Score, after: Score) -> None:
    figures = (
        f"On the held-out plots, the IoU goes from {before.iou:.3f} to {after.iou:.3f}, and the arrays found "
        f"from {before.arrays_found} to {after.arrays_found} of {after.arrays}."
    )
    if after.is_better_than(before):
        log.info(
            "The adapted model is better on the checked ground. %s On other ground it can be worse than the "
            "earlier model, so check the new map.",
            figures,
        )
    else:
        warn(f"The adapted model is no better. {figures} Keep the earlier model, or check more plots.")
