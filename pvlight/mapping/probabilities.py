"""An orthophoto's probability field."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pvlight.calibration.record import CalibrationRecord
from pvlight.errors import warn
from pvlight.geo.colours import Colours, read_rgb
from pvlight.mapping.extent import Extent
from pvlight.models.predictor import Predictor


def predict_probabilities(
    image: Path, colours: Colours, extent: Extent, predictor: Predictor, record: CalibrationRecord | None
) -> NDArray[np.float32]:
    """Raw without a ``record``. NaN in the void, and away from the area of interest."""
    rgb, valid = read_rgb(image, extent.whole, extent.part, colours)
    wanted = extent.wanted(valid)
    if not wanted.any():
        warn(f"Every pixel of {image} that was to be mapped is transparent or nodata. Check its mask.")
    field = predictor.logits(rgb, wanted)
    for rows in field.split(256):  # In place and by parts: the field can be a gigabyte.
        rows.copy_(record.probabilities(rows) if record else rows.sigmoid())
    return field.masked_fill_(torch.from_numpy(~wanted), torch.nan).numpy()
