"""Reading a mask or a probability raster from another tool as a probability field."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pvlight.data.masks import (
    IGNORE_INDEX,
    MaskReading,
    check_pv_share,
    check_reading,
    choose_reading,
    distinct,
    warn_if_drawn_in_alpha,
)
from pvlight.errors import InputError, warn
from pvlight.geo.mosaic import Sheet, paste
from pvlight.geo.pixel_values import TRANSPARENT, read_values
from pvlight.geo.raster import Raster
from pvlight.geo.windows import Window, shape_of
from pvlight.inference.options import ModelOptions, parse_threshold
from pvlight.mapping.blocks import Block
from pvlight.mapping.sources import Advance, Field, Inference, Notes, Reading, Source

# Resampling and half precision can push probabilities this far outside [0, 1].
_OVERSHOOT = 1e-3


class MaskSource(Source):
    """Reads floats from 0 to 1 as probabilities, and any other mask by the rule that training uses.

    Args:
        stated: Which values are PV, if the user has said so.
    """

    def __init__(
        self,
        bands: Sequence[int] | None,
        threshold: float | str | None,
        raster: Raster,
        stated: MaskReading | None,
    ) -> None:
        if bands and len(bands) > 1:
            raise InputError(f"With --mask, --bands names one band, not {bands}.")
        if stated and threshold:
            raise InputError("--threshold and the mask's own settings both define PV. Give only one.")
        self.band, self.stated = self.settings = bands[0] if bands else None, stated
        self.raster, self.threshold = raster, float(parse_threshold(threshold, ()) or 0.5)
        if "float" not in raster.dtype and self.threshold != 0.5:
            warn(
                f"{raster.path} is a mask of integers, which --threshold does not change. "
                "--mask-threshold cuts its values."
            )
            self.threshold = 0.5
        if not (threshold or stated) and (own := raster.threshold) not in (None, "0.5"):
            warn(f"{raster.path} is cut at 0.5. For the arrays that came with it, give --threshold {own}.")

    def summarize(self, notes: Sequence[Notes]) -> dict[str, Any]:
        path, nodata = self.raster.path, self.raster.nodata
        values = {value for one in notes for value in one.mask_values}
        pv_pixels = sum(one.pv_pixels for one in notes)
        check_pv_share(pv_pixels, sum(one.mask_pixels for one in notes), self.stated, str(path))
        if self.stated:
            check_reading(self.stated, values)
        elif nodata == 1 and "float" in self.raster.dtype:
            warn(f"{path} declares 1 as nodata, so pixels that are surely PV are skipped. Unset nodata.")
        elif nodata in (1, 255) and not pv_pixels:
            warn(
                f"{path} declares {nodata:g} as nodata and holds no PV. If {nodata:g} is PV, give "
                f"data.positive_values={nodata:g}."
            )
        else:
            warn_if_drawn_in_alpha(values, str(path))
        return {"warnings": [], **dict.fromkeys(["tta", "method", "temperature", "checkpoint_sha256"])}

    def read(self, block: Block) -> Reading:
        notes, field = Notes(), np.zeros(shape_of(block.context), dtype=np.float32)

        def read_sheet(sheet: Sheet, window: Window) -> tuple[NDArray, NDArray[np.bool_]]:
            values, nodata = read_values(sheet.path, window, self.band, sheet.part)
            if self.stated:
                nodata &= ~np.isin(values, self.stated.positive_values)
            probabilities, known = self._decode(values, ~nodata, sheet.name, notes)
            is_pv = known & (probabilities > self.threshold)
            notes.pv_pixels += int(np.count_nonzero(is_pv))
            # Many masks declare their background as nodata, or leave it transparent.
            is_background = (values == 0) | (values == TRANSPARENT) | np.isnan(values)
            if np.array_equal(is_pv, known):
                is_background |= nodata
            notes.mask_pixels += int(np.count_nonzero(known | is_background))
            return probabilities, known

        valid = paste(block.sheets, block.context, read_sheet, field, notes.faults)
        return Reading(field, valid, block.wanted(valid), notes)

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
                    "which are PV, with data.positive_values=[A,B] for class codes, or with "
                    "data.mask_threshold=VALUE, which is 0 for logits. Declare any fill value as nodata."
                )
        found = distinct(values[known])
        reading = self.stated or choose_reading({name: found}, lambda: False)
        notes.mask_values = [*found.union(notes.mask_values)]
        if not self.stated:
            notes.pv_values = [*found.intersection(reading.positive_values).union(notes.pv_values)]
        decoded = reading.decode(values)
        return decoded == 1, known & (decoded != IGNORE_INDEX)

    def start(self, blocks: Sequence[Block]) -> Inference:
        def infer(block: Block, reading: Reading, advance: Advance) -> Field:
            advance(block.km2)
            return Field(np.where(reading.wanted, reading.values, np.nan))

        return infer


def check_unused(options: ModelOptions, **others: object) -> None:
    """Refuse the settings that only a network has a use for."""
    own = {name: getattr(options, name) for name in ("calibrate", "tta", "tile_size", "method")}
    if given := [name.replace("_", "-") for name, value in (others | own).items() if value]:
        raise InputError(f"--mask runs no network, so --{given[0]} has no use. Leave out one of the two.")


def check_one_pv_value(pv_values: Collection[float]) -> None:
    """Refuse a mask whose blocks, each read alone, disagree about what 255 means."""
    if len(pv_values) > 1:
        raise InputError(
            "The mask holds the integers 0, 1, 255, and some parts hold no 1. Give data.positive_values=1 "
            "if 255 is to be ignored, or data.positive_values=[1,255] if both are PV."
        )
