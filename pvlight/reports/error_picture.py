"""A picture of a tile beside its true positives, false positives and false negatives."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

OUTCOMES = {"found": "#56B4E9", "false": "#FF6A1F", "missed": "#F0E442"}


def error_picture(rgb: NDArray[np.uint8], target: NDArray[np.uint8], found: NDArray[np.bool_]) -> Image.Image:
    """Draw the tile ``rgb``, of shape (3, H, W), beside a copy that is coloured by outcome.

    Labels other than 0 and 1 are ignored, and drawn black.
    """
    photo = rgb.transpose(1, 2, 0)
    marked = np.where(target[..., None] <= 1, photo.mean(axis=2, keepdims=True) * 0.6, np.zeros(3))
    places = found & (target == 1), found & (target == 0), ~found & (target == 1)
    for colour, where in zip(OUTCOMES.values(), places, strict=True):
        marked[where] = ImageColor.getrgb(colour)
    gap = np.full((len(photo), 2, 3), 255)
    return Image.fromarray(np.hstack([photo, gap, marked]).astype(np.uint8))
