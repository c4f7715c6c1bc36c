"""Training augmentation: the eight symmetries of a square, and changes of scale, light and sensor."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms import v2

from pvlight.data.masks import IGNORE_INDEX

_PHOTOMETRIC = v2.Compose(
    [
        v2.RandomApply([v2.ColorJitter(brightness=0.25, contrast=0.25, saturation=0.25, hue=0.03)], p=0.8),
        v2.RandomApply([v2.GaussianBlur(kernel_size=5, sigma=(0.3, 1.0))], p=0.2),
        v2.RandomApply([v2.GaussianNoise(sigma=0.02)], p=0.2),
    ]
)


def augment(image: Tensor, mask: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Augment an image and its mask at random, and resize both to ``size`` × ``size``.

    ``image`` is (3, S, S) with values in 0..1, and ``mask`` is (S, S).
    """
    if len(mask) != size:
        planes = torch.cat([image, (mask == 1)[None], (mask == IGNORE_INDEX)[None]])
        planes = interpolate(planes[None], (size, size), mode="bilinear")[0]
        image, mask = planes[:3], (planes[3] > 0.5).byte().masked_fill(planes[4] > 0, IGNORE_INDEX)
    if torch.rand(()) < 0.5:
        image, mask = image.flip(-1), mask.flip(-1)
    turns = int(torch.randint(4, ()))
    return _PHOTOMETRIC(image.rot90(turns, (-2, -1))), mask.rot90(turns, (-2, -1))
