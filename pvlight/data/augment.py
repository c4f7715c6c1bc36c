"""Training augmentation: the eight symmetries of a square, and changes of light and sensor."""

import torch
from torch import Tensor
from torchvision.transforms import v2

_PHOTOMETRIC = v2.Compose(
    [
        v2.RandomApply([v2.ColorJitter(brightness=0.25, contrast=0.25, saturation=0.25, hue=0.03)], p=0.8),
        v2.RandomApply([v2.GaussianBlur(kernel_size=5, sigma=(0.3, 1.0))], p=0.2),
        v2.RandomApply([v2.GaussianNoise(sigma=0.02)], p=0.2),
    ]
)


def augment(image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """``image`` is (3, S, S) in 0..1 and ``mask`` is (S, S)."""
    if torch.rand(()) < 0.5:
        image, mask = image.flip(-1), mask.flip(-1)
    turns = int(torch.randint(4, ()))
    return _PHOTOMETRIC(image.rot90(turns, (-2, -1))), mask.rot90(turns, (-2, -1))
