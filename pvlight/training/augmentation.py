"""Training augmentation: the symmetries of a square, and changes of scale, light, sensor and module.

An image is (3, S, S) with values in 0..1, and its mask is (S, S).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from pvlight.data.masks import IGNORE_INDEX
from pvlight.errors import check_range

Crop = tuple[Tensor, Tensor]

_HAZE = torch.tensor([0.55, 0.7, 0.85]).view(3, 1, 1)


@dataclass(frozen=True)
class Augmentation:
    """How training crops are varied. The attributes are the config's `data.*` keys of the same names.

    Attributes:
        scale_jitter: Crops are enlarged or shrunk by a factor of up to 1 plus this.
        colour_jitter: Brightness, contrast, gamma and saturation change by a factor of up to 1 plus this.
        shadows: The share of the crops on which a shadow is cast.
        dark_modules: The share of the crops whose PV is darkened, as all-black modules are.
        pasted_arrays: The share of the crops onto which the PV of another crop is pasted.
    """

    scale_jitter: float
    colour_jitter: float
    shadows: float
    dark_modules: float
    pasted_arrays: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_range(f"data.{name}", value, 0, 1)

    def vary(self, image: Tensor, mask: Tensor) -> Tensor:
        """Return the image with other modules, in another light and from another sensor."""
        if happens(self.dark_modules):
            image = _darken_modules(image, mask == 1)
        if happens(self.shadows):
            image = _cast_shadow(image)
        if happens(0.8):
            image = _change_colours(image, self.colour_jitter)
        if happens(0.4):
            # A weight above 1 sharpens the image, and one below 1 blurs it.
            image = torch.lerp(_blurred(image), image, _uniform(0, 2))
        if happens(0.2):
            image = image + _uniform(0, 0.03) * torch.randn_like(image)
        return image.clamp(0, 1)


def happens(probability: float) -> bool:
    return _uniform(0, 1) < probability


def random_factor(jitter: float) -> float:
    """Return a factor between 1 / (1 + jitter) and 1 + jitter."""
    return (1 + jitter) ** _uniform(-1, 1)


def resize_and_turn(image: Tensor, mask: Tensor, size: int) -> Crop:
    """Resize a crop to ``size`` × ``size``, and apply one of the eight symmetries at random."""
    if len(mask) != size:
        planes = torch.cat([image, (mask == 1)[None], (mask == IGNORE_INDEX)[None]])
        planes = interpolate(planes[None], (size, size), mode="bilinear")[0]
        image, mask = planes[:3], (planes[3] > 0.5).byte().masked_fill(planes[4] > 0, IGNORE_INDEX)
    if happens(0.5):
        image, mask = image.flip(-1), mask.flip(-1)
    turns = int(torch.randint(4, ()))
    return image.rot90(turns, (-2, -1)), mask.rot90(turns, (-2, -1))


def paste_arrays(source: Crop, onto: Crop) -> Crop:
    """Copy the PV of one crop to the same place in another."""
    is_pv = source[1] == 1
    return torch.where(is_pv, source[0], onto[0]), onto[1].masked_fill(is_pv, 1)


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def _blurred(planes: Tensor) -> Tensor:
    return avg_pool2d(planes, 3, stride=1, padding=1, count_include_pad=False)


def _darken_modules(image: Tensor, is_pv: Tensor) -> Tensor:
    """Make the PV darker and greyer, and fade the frames between its modules."""
    if not is_pv.any():
        return image
    modules = torch.lerp(image, image.mean(dim=0), _uniform(0.3, 1))
    mean = modules[:, is_pv].mean()
    modules = torch.lerp(modules, mean, _uniform(0, 0.6)) * min(1, _uniform(0.12, 0.3) / (float(mean) + 1e-6))
    return torch.lerp(image, modules, _blurred(is_pv[None].float()))


def _cast_shadow(image: Tensor) -> Tensor:
    """Darken the image with the shadows of trees, of an orchard's rows, or of a house."""
    size, angle = image.shape[-1], _uniform(0, 2 * math.pi)
    offsets = torch.arange(size) - size * torch.rand(2, 1)

    def distances(angle: float) -> Tensor:
        return offsets[0, :, None] * math.cos(angle) + offsets[1] * math.sin(angle)

    def noise(cells: int) -> Tensor:
        return interpolate(torch.randn(1, 1, cells, cells), (size, size), mode="bicubic")[0, 0]

    kind = int(torch.randint(3, ()))
    if kind == 0:
        shaded = noise(int(torch.randint(3, 9, ()))) > 0.5
    elif kind == 1:
        rows = torch.sin(2 * math.pi * distances(angle) / _uniform(10, 24))
        shaded = rows + _uniform(0.1, 0.5) * noise(size // 4) > _uniform(-0.3, 0.5)
    else:
        along, across = distances(angle), distances(angle + _uniform(0.5, 2))
        shaded = (along > 0) & (across > 0) & (along < size * _uniform(0.15, 1))
    # A shadow is lit by the sky alone, and so is bluer than its surroundings.
    light = _uniform(0.25, 0.6) * (1 + _uniform(0, 0.3) * torch.tensor([-0.5, 0, 1])).view(3, 1, 1)
    return torch.lerp(image, image * light, _blurred(shaded[None].float()))


def _change_colours(image: Tensor, jitter: float) -> Tensor:
    image = image.clamp(min=1e-3) ** random_factor(jitter)
    image = torch.lerp(image.mean(dim=0), image, random_factor(jitter))
    image = torch.lerp(image.mean(), image, random_factor(jitter))
    white_balance = torch.tensor([random_factor(jitter / 5) for _ in range(3)]).view(3, 1, 1)
    image = image * white_balance * random_factor(jitter)
    # Haze lifts the blacks and turns them blue, which makes a shadow look like a module.
    return torch.lerp(image, _HAZE, max(0, _uniform(-jitter, jitter) / 2))
