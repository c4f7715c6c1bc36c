"""Labelled pixels counted by logit, from which every fit, score and threshold is computed."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pvlight.calibration.scaling import Scaling


@dataclass(frozen=True)
class LogitCounts:
    """The number of negative and of positive pixels at each of ``logits``, which are in ascending order."""

    logits: NDArray[np.float64]
    negatives: NDArray[np.int64]
    positives: NDArray[np.int64]

    @property
    def pixels(self) -> int:
        return int(self.negatives.sum()) + self.positive_pixels

    @property
    def positive_pixels(self) -> int:
        return int(self.positives.sum())

    def scaled(self, scaling: Scaling) -> Self:
        """Return the same pixels with their calibrated logits."""
        return replace(self, logits=scaling.logits(self.logits))
