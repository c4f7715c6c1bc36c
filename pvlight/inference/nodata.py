"""What the network sees in place of nodata."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_cdt


def mirror_into_nodata(rgb: NDArray[np.uint8], valid: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Fill the nodata of ``rgb`` (3, H, W) with the mirror image of the imagery beside it.

    A network has never seen an area of one flat colour, and may take its whole border for an array.
    """
    if valid.all() or not valid.any():
        return rgb
    nearest = distance_transform_cdt(~valid, return_distances=False, return_indices=True)
    opposite = np.ravel_multi_index(2 * nearest - np.indices(valid.shape, np.int32), valid.shape, mode="clip")
    # Where the opposite pixel is nodata too, its own nearest valid pixel stands in.
    return rgb.reshape(3, -1).take(np.ravel_multi_index(nearest, valid.shape).take(opposite), axis=1)
