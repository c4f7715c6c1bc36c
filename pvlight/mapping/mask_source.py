"""Reading a mask or a probability raster from another tool as a probability field."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pvlight.errors import InputError, listed, warn
from pvlight.geo.mosaic import Sheet, paste
from pvlight.geo.raster import Raster, read_values
from pvlight.geo.windows import Window, shape_of
from pvlight.inference.options import ModelOptions, parse_threshold
from pvlight.mapping.blocks import Block
from pvlight.mapping.sources import Advance, Field, Inference, Notes, Reading, Source

# Resampling and half precision can push probabilities this far outside [0, 1].
_OVERSHOOT = 1e-3


class MaskSource(Source):
    def __init__(self, bands: Sequence[int] | None, threshold: float | str | None, raster: Raster) -> None:
        if bands and len(bands) > 1:
            raise InputError(f"With --mask, --bands names one band, not {bands}.")
        self.band = self.settings = bands[0] if bands else None
        self.raster, self.threshold = raster, float(parse_threshold(threshold, ()) or 0.5)
        if "float" not in raster.dtype and self.threshold != 0.5:
            warn(f"{raster.path} is a mask of integers, which --threshold does not change.")
            self.threshold = 0.5
        if not threshold and (own := raster.threshold) not in (None, "0.5"):
            warn(f"{raster.path} is cut at 0.5. For the arrays that came with it, give --threshold {own}.")

    def summarize(self, notes: Sequence[Notes]) -> dict[str, Any]:
        path, nodata = self.raster.path, self.raster.nodata
        if "float" in self.raster.dtype:
            if nodata == 1:
                warn(f"{path} declares 1 as nodata, so pixels that are surely PV are skipped. Unset nodata.")
        elif nodata in (1, 255) and not any(one.pv_values for one in notes):
            warn(f"{path} declares {nodata:g} as nodata and holds no PV. If {nodata:g} is PV, unset nodata.")
        return {"warnings": [], **dict.fromkeys(["tta", "method", "temperature", "checkpoint_sha256"])}

    def read(self, block: Block) -> Reading:
        notes, field = Notes(), np.zeros(shape_of(block.context), dtype=np.float32)

        def read_sheet(sheet: Sheet, window: Window) -> tuple[NDArray, NDArray[np.bool_]]:
            values = read_values(sheet.path, window, self.band)
            known = ~np.ma.getmaskarray(values)
            if np.issubdtype(values.dtype, np.floating):
                return _probabilities(values.data, known, sheet.name)
            is_pv = (values.data != 0) & known
            found = np.unique(values.data[is_pv]).tolist()
            check_mask_values(found, sheet.name)
            notes.pv_values += found
            return is_pv, known

        valid = paste(block.sheets, block.context, read_sheet, field, notes.faults)
        return Reading(field, valid, block.wanted(valid), notes)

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


def check_mask_values(pv_values: Collection[int], name: str) -> None:
    if set(pv_values) not in (set(), {1}, {255}):
        raise InputError(
            f"{name} holds the integers {listed({0, *pv_values})}. A mask holds 0/1 or 0/255. Save "
            "probabilities as floats from 0 to 1, or declare the extra value as nodata."
        )


def _probabilities(values: NDArray, known: NDArray[np.bool_], name: str) -> tuple[NDArray, NDArray[np.bool_]]:
    known &= ~np.isnan(values)
    low, high = values.min(where=known, initial=1), values.max(where=known, initial=0)
    if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
        raise InputError(
            f"{name} holds floats from {low:g} to {high:g}, which are not probabilities. Scale them "
            "to 0..1, with a sigmoid if they are logits, and declare any fill value as nodata."
        )
    return values.clip(0, 1, out=values), known
