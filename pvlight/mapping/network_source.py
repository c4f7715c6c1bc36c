"""An orthophoto's probability field, block by block."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pvlight.calibration.record import CalibrationRecord
from pvlight.geo.colours import Colours, read_mosaic
from pvlight.geo.windows import Window, Shape, common, window_at, shape_of, within
from pvlight.mapping.blocks import Block
from pvlight.mapping.sources import Advance, Field, Inference, Notes, Reading
from pvlight.inference.predictor import Predictor
from pvlight.inference.tiling import Tiling

Index = tuple[int, int]


@dataclass(frozen=True)
class NetworkSource:
    """The mosaic is resampled from ``native_shape`` to ``shape``. With no ``record``, it is uncalibrated."""

    predictor: Callable[[], Predictor]
    record: CalibrationRecord | None
    bands: Colours
    native_shape: Shape
    shape: Shape

    def read(self, block: Block) -> Reading:
        notes = Notes()
        rgb, valid = read_mosaic(
            block.sheets, self.native_shape, self.shape, block.context, self.bands, notes.faults
        )
        return Reading(rgb, valid, block.wanted(valid), notes)

    def start(self, blocks: Sequence[Block]) -> Inference:
        return _Blender(self, blocks)

    def colours(self, values: NDArray) -> NDArray[np.uint8]:
        return values


class _Share(NamedTuple):
    """A tile's weighted logits on ``part`` of the grid."""

    part: Window
    logits: Tensor
    refined: float

    def cut(self, part: Window) -> "_Share":
        return _Share(part, self.logits[within(part, self.part)].clone(), self.refined)


class _Blender:
    """It keeps what a tile adds to the blocks still to come, which would otherwise predict it again."""

    def __init__(self, source: NetworkSource, blocks: Sequence[Block]) -> None:
        self.predictor, self.record = source.predictor(), source.record
        self.down, self.across = (Tiling(length, self.predictor.tile_size) for length in source.shape)
        self.to_come = {block.index: block.field for block in blocks}
        self.kept: defaultdict[Index, dict[Index, _Share]] = defaultdict(dict)

    def __call__(self, block: Block, reading: Reading, advance: Advance) -> Field:
        del self.to_come[block.index]
        notes, kept = reading.notes, self.kept.pop(block.index, {})
        if notes.faults:  # Its tiles see a void that those of other blocks may not.
            kept = {}
        field = torch.zeros(shape_of(block.field), device=self.predictor.device)
        tiles = list(product(self.down.touching(block.field[0]), self.across.touching(block.field[1])))
        for tile in tiles:
            part = self.down.span(tile[0]), self.across.span(tile[1])
            wanted = reading.wanted[within(part, block.context)]
            if (own := common(part, block.field)) and wanted[within(own, part)].any():
                share = kept.get(tile) or self._predict(tile, part, block, reading)
                field[within(own, block.field)] += share.logits[within(own, share.part)]
                row, column = divmod(int(wanted.argmax()), wanted.shape[1])
                if common(window_at(part[0].start + row, part[1].start + column, (1, 1)), block.core):
                    notes.tiles, notes.refined_tiles = notes.tiles + 1, notes.refined_tiles + share.refined
            advance(block.km2 / len(tiles))
        notes.precision = str(self.predictor.dtype).removeprefix("torch.")
        raw = field.to("cpu", copy=True).numpy()
        for rows in field.split(256):  # In place and by parts, as the scalers make several copies.
            # On a CPU, the last bit of a float32 sigmoid depends on the pixel's place in the tensor.
            logits = rows.double() if rows.is_cpu else rows
            rows.copy_(self.record.probabilities(logits) if self.record else logits.sigmoid())
        probabilities = field.cpu().numpy()
        probabilities[~reading.wanted[within(block.field, block.context)]] = np.nan
        return Field(probabilities, raw)

    def _predict(self, tile: Index, part: Window, block: Block, reading: Reading) -> _Share:
        here = within(part, block.context)
        weights = self.predictor.weights(self.down.weights(tile[0]), self.across.weights(tile[1]))
        weights *= torch.from_numpy(reading.wanted[here]).to(weights.device)
        logits = self.predictor.tile(reading.values[:, *here], weights)
        share = _Share(part, logits.mean * weights, logits.refined)
        for rows, columns in product(range(3), range(-2, 3)) if not reading.notes.faults else ():
            later = block.index[0] + rows, block.index[1] + columns
            if later in self.to_come and (needed := common(part, self.to_come[later])):
                self.kept[later][tile] = share.cut(needed)
        return share
