"""An orthophoto's probabilities by a model, block by block."""

import logging
from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np

from pvlight.errors import warn_each
from pvlight.geo.colours import Colours, read_mosaic
from pvlight.geo.ground import mean_gsd, shape_at
from pvlight.geo.mosaic import Mosaic
from pvlight.geo.windows import common, within
from pvlight.inference.blending import Blender
from pvlight.inference.model import Model
from pvlight.inference.tta import ADAPTIVE
from pvlight.mapping.blocks import Block
from pvlight.mapping.sources import Advance, Field, Inference, Notes, Reading, Source

log = logging.getLogger(__name__)

# Imagery that is coarser than the model's by more than this factor lacks the calibration data's detail.
_COARSER = 1.25


class NetworkSource(Source):
    """Predicts a mosaic, after resampling it to the model's ground resolution."""

    def __init__(self, model: Model, colours: Colours, mosaic: Mosaic) -> None:
        native = mosaic.georeference
        self.model, self.bands, self.native_shape = model, colours, native.shape
        self.shape = shape_at(model.gsd, native.shape, native.pixel_size)
        self.threshold, self.gsd, self.tile_size = model.threshold, model.gsd, model.tile_size
        self.torch_device = None if model.is_onnx else model.options.device
        self.calibration = model.array_calibration
        if because := self.calibration.no_interval_because or _why_no_interval(model, mosaic):
            self.calibration = self.calibration._replace(no_interval_because=because)
        self.cautions = warn_each([*model.cautions(), *model.synthetic_caution(mosaic.first.synthetic)])
        self.settings = self.summarize([]), colours, model.options.device, str(model.options.precision)
        if model.gsd is None:
            log.info("The checkpoint states no ground resolution, so the image is not resampled.")

    def for_workers(self) -> Source:
        sent = copy(self)
        sent.model = self.model.for_workers()
        return sent

    def summarize(self, notes: Sequence[Notes]) -> dict[str, Any]:
        model, tiles = self.model, sum(one.tiles for one in notes)
        refined_share = round(sum(one.refined_tiles for one in notes) / max(tiles, 1), 4)
        return {
            "warnings": [*self.cautions, *sorted({one.drift for one in notes if one.drift})],
            "tta": model.tta,
            "method": model.scaling.method,
            "temperature": model.record.temperature if model.record else 1.0,
            "checkpoint_sha256": model.sha256,
            "record_tta": model.record and model.record.tta,
            "tile_size": model.tile_size,
            "model_gsd": model.gsd,
            "synthetic_model": model.card.synthetic,
            "precision": ", ".join(sorted({one.precision or "" for one in notes})),
            "tiles": tiles,
            "refined_share": refined_share if model.tta == ADAPTIVE else None,
        }

    def read(self, block: Block) -> Reading:
        notes = Notes()
        rgb, valid = read_mosaic(
            block.sheets, self.native_shape, self.shape, block.context, self.bands, notes.faults
        )
        return Reading(rgb, valid, block.wanted(valid), notes)

    def start(self, blocks: Sequence[Block]) -> Inference:
        predictor = self.model.predictor
        blender = Blender(predictor, self.shape, {block.index: block.field for block in blocks})

        def infer(block: Block, reading: Reading, advance: Advance) -> Field:
            notes = reading.notes
            # A block with an unreadable sheet sees nodata where its neighbours may see pixels.
            (logits,), tiles = blender.blend(
                block.index,
                block.context,
                reading.values,
                reading.valid,
                reading.wanted,
                shares_tiles=not notes.faults,
                progress=lambda share: advance(share * block.km2),
            )
            refined = [share for first_pixel, share in tiles if common(first_pixel, block.core)]
            notes.tiles, notes.refined_tiles = len(refined), sum(refined)
            notes.precision, notes.drift = predictor.backend.precision, predictor.backend.drift
            probabilities = self.model.scaling.probabilities(logits)
            probabilities[~reading.wanted[within(block.field, block.context)]] = np.nan
            return Field(probabilities, logits)

        return infer


def _why_no_interval(model: Model, mosaic: Mosaic) -> str | None:
    """Return why the calibration cannot vouch for this way of predicting, whatever is found."""
    gsd, record = mean_gsd(mosaic.georeference.pixel_size), model.record
    if record and record.tile_size not in (None, model.tile_size):
        return f"the calibration was fitted in tiles of {record.tile_size} px, not {model.tile_size} px"
    if record and record.unreliable:
        return "the calibration is unreliable"
    if model.card.synthetic and not mosaic.first.synthetic:
        return "the model has seen only synthetic roofs"
    if model.gsd and gsd > _COARSER * model.gsd:
        return f"the imagery has {gsd:.3g} m per pixel, and the calibration data had {model.gsd:.3g} m"
    return None
