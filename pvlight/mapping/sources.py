"""What a block's probabilities can come from: a network, or another tool's raster."""

import logging
import random
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import shapely
from numpy.typing import NDArray

from pvlight.data.masks import (
    IGNORE_INDEX,
    MaskReading,
    Void,
    background_voids,
    check_pv_share,
    check_reading,
    choose_reading,
    distinct,
    voids_in,
    warn_if_drawn_in_alpha,
)
from pvlight.errors import InputError, UnreadableError, warn, warn_each
from pvlight.geo.georeference import Georeference
from pvlight.geo.ground import mean_gsd, shape_at
from pvlight.geo.mosaic import Mosaic
from pvlight.geo.pixels import TRANSPARENT, Colours, read_mosaic, read_values
from pvlight.geo.sheets import Faults, Sheet, SheetPixels, paste, read_patiently
from pvlight.geo.windows import Window, common, shape_of, window_at, within
from pvlight.inference.blender import Blender
from pvlight.inference.existence import ArrayCalibration
from pvlight.inference.model import Model, ModelOptions, parse_threshold
from pvlight.inference.predictor import ADAPTIVE
from pvlight.inventory.summary import Prediction, without_network
from pvlight.mapping.blocks import Block

log = logging.getLogger(__name__)

T = TypeVar("T")
Progress = Callable[[float], object]
"""A callback that is given the share of a block that was done since its last call."""

# Resampling and half precision can push probabilities this far outside [0, 1].
_OVERSHOOT = 1e-3
_NO_NETWORK = "--mask runs no network"
# A mask's background is told from its gaps in at most this many windows of this side.
_SURVEYED_WINDOWS, _SURVEYED_PX = 256, 2048
# The edge of a mask cuts an array over less than one of these. A collar takes a whole side.
_LONGEST_EDGE_M, _LONGEST_EDGE_SHARE = 75, 0.15


@dataclass
class Notes:
    """What a block adds to the summary, and to the checks that need all blocks.

    Attributes:
        checksum: That of the pixels that were read for it.
        plain_pixels, pv_pixels: The number of its pixels that are neither PV nor blank, and that are PV.
        arrays: The number of arrays and pieces of arrays.
        tiles: The number of tiles whose first wanted pixel lies in its core, so that each counts once.
        drift: The warning of a back end that does not give the calibrated logits.
        mask_values: A selection of the values that a mask holds.
        pv_values: Those of them that were taken as PV without a setting that says so.
        nodata_pixels: The number of a mask's pixels that hold its nodata value.
    """

    faults: Faults = field(default_factory=dict)
    checksum: int = 0
    plain_pixels: int = 0
    pv_pixels: int = 0
    arrays: int = 0
    tiles: int = 0
    refined_tiles: float = 0
    precision: str | None = None
    drift: str | None = None
    mask_values: list[float] = field(default_factory=list)
    pv_values: list[float] = field(default_factory=list)
    nodata_pixels: int = 0


@dataclass(frozen=True)
class Reading:
    """The pixels of a block's context: colours (3, H, W) or probabilities (H, W)."""

    values: NDArray
    valid: NDArray[np.bool_]
    wanted: NDArray[np.bool_]
    notes: Notes

    def checksum(self) -> int:
        return zlib.crc32(self.valid.tobytes(), zlib.crc32(self.values.tobytes()))


class Field(NamedTuple):
    """A block's ``probabilities``, with NaN where none is wanted, and a network's raw ``logits``."""

    probabilities: NDArray[np.float32]
    logits: NDArray[np.float32] | None
    notes: Notes


Inference = Callable[[Block, Reading, Progress], Field]


class Source(ABC):
    """The probabilities of a mosaic, and what is known about them.

    Attributes:
        gsd, tile_size: The resolution and the tiles that the source works in, if it needs any.
        torch_device: The device that it asks torch for, if it runs on torch.
        settings: Everything about the source that a block's result depends on.
    """

    threshold: float
    settings: object
    calibration = ArrayCalibration.none(_NO_NETWORK)
    gsd: float | None = None
    tile_size: int | None = None
    torch_device: str | None = None

    def for_workers(self) -> "Source":
        """Return what is sent to the workers of a cluster."""
        return self

    @abstractmethod
    def prediction(self, notes: Sequence[Notes]) -> Prediction:
        """Return the source's fields of the summary, and warn of what the notes of all blocks show."""

    @abstractmethod
    def read(self, block: Block) -> Reading: ...

    @abstractmethod
    def start(self, blocks: Sequence[Block]) -> Inference:
        """Return the function that infers these blocks. It will be given them in this order."""


class NetworkSource(Source):
    """Predicts a mosaic, after resampling it to the model's ground resolution."""

    def __init__(self, model: Model, colours: Colours, mosaic: Mosaic) -> None:
        native = mosaic.georeference
        self.model, self.colours, self.native_shape = model, colours, native.shape
        self.shape = shape_at(model.gsd, native.shape, native.pixel_size)
        self.threshold, self.gsd, self.tile_size = model.threshold, model.gsd, model.tile_size
        self.torch_device = None if model.is_onnx else model.options.device
        self.calibration = model.array_calibration
        # Without any notes, the prediction names just the model and how it is used.
        self.settings = self.prediction([]), colours, model.options.device, str(model.options.precision)
        warn_each(model.cautions())
        warn_each(model.imagery_cautions(mean_gsd(native.pixel_size), mosaic.first.synthetic))
        if model.gsd is None:
            log.info("The checkpoint states no ground resolution, so the image is not resampled.")

    def for_workers(self) -> Source:
        sent = copy(self)
        sent.model = self.model.for_workers()
        return sent

    def prediction(self, notes: Sequence[Notes]) -> Prediction:
        model, tiles = self.model, sum(one.tiles for one in notes)
        refined_share = round(sum(one.refined_tiles for one in notes) / max(tiles, 1), 4)
        return Prediction(
            threshold=self.threshold,
            tta=model.tta,
            method=model.scaling.method,
            temperature=model.record.temperature if model.record else 1.0,
            checkpoint_sha256=model.sha256,
            builtin_model=model.builtin_version,
            no_existence_because=self.calibration.no_existence_because,
            record_tta=model.record.tta if model.record else None,
            tile_size=model.tile_size,
            model_gsd=model.gsd,
            synthetic_model=model.card.synthetic,
            precision=", ".join(sorted({one.precision or "" for one in notes})),
            tiles=tiles,
            refined_share=refined_share if model.tta == ADAPTIVE else None,
        )

    def read(self, block: Block) -> Reading:
        faults: Faults = {}
        rgb, valid = read_mosaic(
            block.sheets, self.native_shape, self.shape, block.context, self.colours, faults
        )
        return Reading(rgb, valid, block.wanted(valid), Notes(faults))

    def start(self, blocks: Sequence[Block]) -> Inference:
        fields = {block.index: block.field for block in blocks}
        return partial(self._infer, Blender(self.model.predictor, self.shape, fields))

    def _infer(self, blender: Blender, block: Block, reading: Reading, progress: Progress) -> Field:
        (logits,), tiles = blender.blend(
            block.index,
            block.context,
            reading.values,
            reading.valid,
            reading.wanted,
            # A block with an unreadable sheet sees nodata where its neighbours may see pixels.
            shares_tiles=not reading.notes.faults,
            progress=progress,
        )
        probabilities = self.model.scaling.probabilities(logits)
        probabilities[~reading.wanted[within(block.field, block.context)]] = np.nan
        refined = [share for first_pixel, share in tiles if common(first_pixel, block.core)]
        backend = self.model.predictor.backend
        notes = replace(
            reading.notes,
            tiles=len(refined),
            refined_tiles=sum(refined),
            precision=backend.precision,
            drift=backend.drift,
        )
        return Field(probabilities, logits, notes)


class MaskSource(Source):
    """Reads floats from 0 to 1 as probabilities, and any other mask by the rule that training uses.

    A background that is nodata or transparent has the probability 0. Only true gaps have none.

    Args:
        stated: Which values are PV, if the user has said so.
    """

    def __init__(
        self,
        bands: Sequence[int] | None,
        threshold: float | str | None,
        mosaic: Mosaic,
        stated: MaskReading | None,
    ) -> None:
        if bands and len(bands) > 1:
            raise InputError(f"With --mask, --bands names one band, not {bands}.")
        if stated and threshold:
            raise InputError("--threshold and the mask's own settings both define PV. Give only one.")
        raster = mosaic.first
        self.raster, self.stated = raster, stated
        self.band = bands[0] if bands else None
        self.threshold = float(parse_threshold(threshold, ()) or 0.5)
        if "float" not in raster.dtype and self.threshold != 0.5:
            warn(
                f"{raster.path} is a mask of integers, which --threshold does not change. "
                "--mask-threshold cuts its values."
            )
            self.threshold = 0.5
        if not (threshold or stated) and (own := raster.threshold) not in (None, "0.5"):
            warn(f"{raster.path} is cut at 0.5. For the arrays that came with it, give --threshold {own}.")
        if raster.nodata == 1 and not stated:
            warn(f"{raster.path} declares 1 as nodata, which is read as PV all the same. Unset nodata.")
        self._pixel_m = mean_gsd(mosaic.georeference.pixel_size)
        self.background = sorted(self._background_of(mosaic.sheets, skips_unreadable=True))
        self._own_backgrounds: dict[str, set[Void]] = {}
        if len(mosaic.sheets) == 1:
            self._own_backgrounds[mosaic.sheets[0].name] = set()
        self.settings = self.band, stated, self.background

    def prediction(self, notes: Sequence[Notes]) -> Prediction:
        path = self.raster.path
        values = {value for one in notes for value in one.mask_values}
        pv_pixels = sum(one.pv_pixels for one in notes)
        check_pv_share(pv_pixels, pv_pixels + sum(one.plain_pixels for one in notes), self.stated, str(path))
        if self.stated:
            check_reading(self.stated, values)
        elif self.raster.nodata == 255 and not pv_pixels and any(one.nodata_pixels for one in notes):
            raise InputError(
                f"{path} declares 255 as nodata, and holds no other PV. Give --positive-values 255 if that "
                "is PV, or --positive-values 1 if it marks gaps."
            )
        else:
            warn_if_drawn_in_alpha(values, str(path))
        return without_network(_NO_NETWORK, self.threshold)

    def read(self, block: Block) -> Reading:
        notes, field = Notes(), np.zeros(shape_of(block.context), dtype=np.float32)

        def read_sheet(sheet: Sheet, window: Window) -> SheetPixels:
            values, probabilities, known = self._read_sheet(sheet, window, notes)
            valid = known
            if not known.all():
                valid = known | self._is_background(voids_in(values, known), sheet)
                probabilities = np.where(known, probabilities, 0)
            # A collar of zeros cannot be told from ground without PV, so neither covers another sheet.
            return SheetPixels(probabilities, valid, blank=probabilities == 0)

        valid = paste(block.sheets, block.context, read_sheet, field, notes.faults)
        return Reading(field, valid, block.wanted(valid), notes)

    def _is_background(self, voids: NDArray[np.uint8], sheet: Sheet) -> NDArray[np.bool_]:
        """Return which of a sheet's ``voids`` are the background of the mosaic, or of that sheet alone."""
        is_background = np.isin(voids, self.background)
        if voids[~is_background].any():
            if sheet.name not in self._own_backgrounds:
                self._own_backgrounds[sheet.name] = self._background_of([sheet], skips_unreadable=False)
            is_background |= np.isin(voids, [*self._own_backgrounds[sheet.name]])
        return is_background

    def _background_of(self, sheets: Sequence[Sheet], skips_unreadable: bool) -> set[Void]:
        return background_voids(self._surveyed(sheets, skips_unreadable), self._pixel_m)

    def _surveyed(
        self, sheets: Sequence[Sheet], skips_unreadable: bool
    ) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
        """Yield windows from all over the ``sheets``, as ``background_voids`` takes them."""
        draw, read = random.Random(0), partial(self._read_sheet, notes=Notes())
        windows = [
            (sheet, top, left)
            for sheet in _some(sheets, draw)
            for top in _some(range(sheet.part[0].start, sheet.part[0].stop, _SURVEYED_PX), draw)
            for left in _some(range(sheet.part[1].start, sheet.part[1].stop, _SURVEYED_PX), draw)
        ]
        for sheet, top, left in _some(windows, draw):
            window = common(window_at(top, left, (_SURVEYED_PX, _SURVEYED_PX)), sheet.part) or sheet.part
            with suppress(UnreadableError) if skips_unreadable else nullcontext():
                values, probabilities, known = read_patiently(read, sheet, window)
                yield values, known & (probabilities > self.threshold), voids_in(values, known)

    def _read_sheet(
        self, sheet: Sheet, window: Window, notes: Notes
    ) -> tuple[NDArray, NDArray, NDArray[np.bool_]]:
        """Return a window's values, their probabilities, and which of those are known."""
        values, nodata = read_values(sheet.path, window, self.band, sheet.part)
        if nodata.any():
            nodata &= ~np.isin(values, self.stated.positive_values if self.stated else [1])
            notes.nodata_pixels += int(np.count_nonzero(nodata))
        return values, *self._decode(values, ~nodata, sheet.name, notes)

    def _decode(
        self, values: NDArray, known: NDArray[np.bool_], name: str, notes: Notes
    ) -> tuple[NDArray, NDArray[np.bool_]]:
        """Return the probabilities of ``values`` and which are valid, given those that are not nodata."""
        if values.dtype.kind == "f" and not self.stated:
            opaque = known & (values != TRANSPARENT)
            low, high = values.min(where=opaque, initial=1), values.max(where=opaque, initial=0)
            if low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
                return values.clip(0, 1), opaque
            if not np.isin(values[opaque], (0, 1, 255)).all():
                raise InputError(
                    f"{name} holds floats from {low:g} to {high:g}, which are not probabilities. Say "
                    "which are PV, with --positive-values A,B for class codes, or with "
                    "--mask-threshold VALUE, which is 0 for logits. Declare any fill value as nodata."
                )
        found = distinct(values[known])
        reading = self.stated or choose_reading({name: found}, lambda: False)
        notes.mask_values = [*found.union(notes.mask_values)]
        if not self.stated:
            notes.pv_values = [*found.intersection(reading.positive_values).union(notes.pv_values)]
        decoded = reading.decode(values)
        return decoded == 1, known & (decoded != IGNORE_INDEX)

    def start(self, blocks: Sequence[Block]) -> Inference:
        return self._infer

    def _infer(self, block: Block, reading: Reading, progress: Progress) -> Field:
        progress(1)
        return Field(np.where(reading.wanted, reading.values, np.nan), None, reading.notes)


def _some(things: Sequence[T], draw: random.Random) -> list[T]:
    return draw.sample(things, min(len(things), _SURVEYED_WINDOWS))


def check_unused(options: ModelOptions, **others: object) -> None:
    """Refuse the settings that only a network has a use for."""
    own = {name: getattr(options, name) for name in ("calibrate", "tta", "tile_size", "method")}
    if given := [name.replace("_", "-") for name, value in (others | own).items() if value]:
        raise InputError(f"{_NO_NETWORK}, so --{given[0]} has no use. Leave out one of the two.")


def check_one_pv_value(pv_values: Collection[float]) -> None:
    """Refuse a mask whose blocks, each read alone, disagree about what 255 means."""
    if len(pv_values) > 1:
        raise InputError(
            "The mask holds the integers 0, 1, 255, and some parts hold no 1. Give --positive-values 1 "
            "if 255 is to be ignored, or --positive-values 1,255 if both are PV."
        )


def check_no_white_collar(outlines: NDArray[np.object_], grid: Georeference, notes: Sequence[Notes]) -> None:
    """Refuse a mask in which 255 was taken as PV, and runs along the edge as no array does."""
    is_mostly_pv = sum(one.pv_pixels - one.plain_pixels for one in notes) > 0  # It may be inverted.
    if is_mostly_pv or not any(255 in one.pv_values for one in notes):
        return
    edge = shapely.box(0, 0, *grid.shape[::-1]).buffer(-2, join_style="mitre").boundary
    shapely.prepare(edge)
    longest = shapely.length(shapely.intersection(outlines[shapely.intersects(edge, outlines)], edge)).max(
        initial=0
    )
    metres = longest * grid.pixel_m2**0.5
    if metres > _LONGEST_EDGE_M and longest > _LONGEST_EDGE_SHARE * edge.length:
        raise InputError(
            f"One white region runs along {metres:,.0f} m of the mask's edge, as a collar does. Leave it out "
            "with --aoi or, if it is PV, give --positive-values 255."
        )
