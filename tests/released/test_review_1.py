"""The maps and the review in ``review-1/``, which commit 26e3d26 wrote, keep opening."""

from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

import pvlight

FILES = Path(__file__).with_name("review-1")


@pytest.mark.filterwarnings("error::pvlight.PvlightWarning")
def test_the_map_and_its_review_give_the_stored_estimate():
    now, then = pvlight.estimate(FILES / "map", FILES / "review.gpkg"), pvlight.read_map(FILES / "estimate")
    for key in then.summary.keys() - {"format", "files"}:
        assert now.summary[key] == then.summary[key], key
    assert_frame_equal(now.arrays.drop(columns="geometry"), then.arrays.drop(columns="geometry"))
    assert_frame_equal(now.zones, then.zones)
