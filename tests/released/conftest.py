"""Each folder here holds what one commit wrote: ``format-1`` is of a4046d2, and ``release-2`` of a2cbd2f.

Never write those files again. What a later release writes gets a folder of its own.
"""

import pytest

from pvlight.data.synthetic import write_tiles


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The tiles that the released model was trained, calibrated and evaluated on."""
    root = tmp_path_factory.mktemp("released")
    write_tiles(root, {"train": 10, "val": 12, "test": 2}, 64, seed=0)
    return root
