"""The probability field of a mask or probability raster from another tool."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pvlight.errors import InputError, listed, warn
from pvlight.geo.raster import read_values
from pvlight.mapping.extent import Extent

# Resampling and half precision take probabilities this far out of [0, 1].
_OVERSHOOT = 1e-3


def read_probabilities(path: Path, band: int | None, extent: Extent) -> tuple[NDArray[np.float32], bool]:
    """The field, with NaN in the void, and whether the raster is a hard mask of integers."""
    values, nodata = read_values(path, extent.part, band)
    valid = extent.wanted(~np.ma.getmaskarray(values))
    is_hard = not np.issubdtype(values.dtype, np.floating)
    if is_hard:
        found = set(np.unique(values.data[valid]).tolist())
        if not (found <= {0, 1} or found <= {0, 255}):
            raise InputError(
                f"{path} holds the integers {listed(found)}. A mask holds 0/1 or 0/255. Save "
                "probabilities as floats from 0 to 1, or declare the value that means neither as nodata."
            )
        if found <= {0} and nodata in (1, 255) and np.ma.is_masked(values):
            warn(f"{path} declares {nodata:g} as nodata and holds no PV. If {nodata:g} is PV, unset nodata.")
        field = (values.data > 0).astype(np.float32)
    else:
        field = values.data
        low, high = (
            np.fmin.reduce(field, None, where=valid, initial=1),
            np.fmax.reduce(field, None, where=valid, initial=0),
        )
        if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
            raise InputError(
                f"{path} holds floats from {low:g} to {high:g}, which are no probabilities. Scale them "
                "to 0..1, with a sigmoid if they are logits, and declare any fill value as nodata."
            )
        field = field.clip(0, 1, out=field).astype(np.float32, copy=False)
    field[~valid] = np.nan
    return field, is_hard
