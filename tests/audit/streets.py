"""Streets of dark patches, on which the test network `Darkness` finds real and false arrays."""

import numpy as np

from tests.helpers import save_picture


def street(rng, plots=8):
    """A photo and its mask at 10 cm. The darker a patch, the likelier it is PV. One in ten is invisible."""
    grey, mask = np.full((64, 48 * plots), 200, np.uint8), np.zeros((64, 48 * plots), np.uint8)
    for plot in range(plots):
        darkness, (height, width) = rng.choice([0.3, 0.7, 0.95]), rng.integers(14, 40, 2)
        patch = np.s_[8 : 8 + height, 48 * plot + 4 : 48 * plot + 4 + width]
        mask[patch] = rng.random() < darkness
        grey[patch] = 120 - 100 * darkness if rng.random() < 0.9 else 200
    return np.stack([grey] * 3), mask


def streets(count, seed):
    rng = np.random.default_rng(seed)
    return [street(rng) for _ in range(count)]


def save_streets(root, split, drawn):
    for number, (photo, mask) in enumerate(drawn):
        save_picture(root / split / f"images/{number:02}.png", photo.transpose(1, 2, 0))
        save_picture(root / split / f"masks/{number:02}.png", mask)
    return root
