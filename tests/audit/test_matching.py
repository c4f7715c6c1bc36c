import numpy as np
import pytest

from pvlight.audit.arrays import Outlining, _outlined
from tests.helpers import box_mask, fake_model


def test_the_audit_fills_pinholes_as_the_map_does():
    logits = np.where(box_mask(), 5, -5).astype(np.float32)
    logits[35:65:4, 25:95:4] = -5
    way = Outlining(fake_model().scaling, 0.5, "traced")
    (outline,), _ = _outlined(logits, np.zeros(logits.shape, bool), way, 100)
    assert (len(outline.interiors), outline.area) == (0, pytest.approx(3200, abs=1))
