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
        shadows: The share of the crops on which a shadow is cast, and the share whose shadows are tinted.
        decoys: The share of the crops that get a rectangle of grey roofing, which is not PV.
        dark_modules: The share of the crops whose PV is darkened, as all-black modules are.
        pasted_arrays: The share of the crops onto which the PV of another crop is pasted.
    """

    scale_jitter: float
    colour_jitter: float
    shadows: float
    decoys: float
    dark_modules: float
    pasted_arrays: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_range(f"data.{name}", value, 0, 1)

    def vary(self, image: Tensor, mask: Tensor) -> Tensor:
        """Return the image with other modules, in another light and from another sensor."""
        if happens(self.dark_modules):
            image = _darken_modules(image, mask == 1)
        if happens(self.decoys):
            image = _add_decoy(image, mask == 0)
        if happens(self.shadows):
            image = _cast_shadow(image, mask == 0)
        if happens(self.shadows):
            image = _tint_shadows(image)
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


def _random_axes(size: int) -> tuple[Tensor, Tensor]:
    """Return each pixel's coordinates along two perpendicular axes, at a random angle and origin."""
    rows, columns = torch.arange(size) - size * torch.rand(2, 1)
    angle = _uniform(0, 2 * math.pi)
    cos, sin = math.cos(angle), math.sin(angle)
    return rows[:, None] * cos + columns * sin, columns * cos - rows[:, None] * sin


def _smooth_noise(size: int, grain_px: float) -> Tensor:
    cells = max(3, int(size / grain_px))
    return interpolate(torch.randn(1, 1, cells, cells), (size, size), mode="bicubic")[0, 0]


def _add_decoy(image: Tensor, is_background: Tensor) -> Tensor:
    """Add a rectangle of plain or ribbed grey roofing. It has an array's shape, but no grid of modules."""
    size = image.shape[-1]
    along, across = _random_axes(size)
    inside = (along.abs() < _uniform(5, 25)) & (across.abs() < _uniform(5, 18)) & is_background
    ribs = _smooth_noise(2 * size, _uniform(1, 4))[0, along.round().long() % (2 * size)]
    texture = _uniform(0, 0.05) * ribs + _uniform(0, 0.04) * _smooth_noise(size, _uniform(2, 12))
    blueness = _uniform(-0.03, 0.08) * torch.tensor([-1, 0.2, 1]).view(3, 1, 1)
    roofing = torch.lerp(image, _uniform(0.3, 0.75) + blueness + texture, _uniform(0.8, 1))
    edge = _blurred(inside[None].float()) if happens(0.5) else inside[None].float()
    return torch.lerp(image, roofing, edge)


def _cast_shadow(image: Tensor, is_background: Tensor) -> Tensor:
    """Darken the image with the shadows of trees, of an orchard's rows, or of a house."""
    size, kind = image.shape[-1], _uniform(0, 1)
    along, across = _random_axes(size)
    if kind < 0.3:
        crowns = _smooth_noise(size, _uniform(10, 30))
        shaded = crowns + _uniform(0, 0.3) * _smooth_noise(size, 3) > _uniform(0.3, 1)
    elif kind < 0.5:
        rows = torch.sin(2 * math.pi * along / _uniform(10, 24))
        shaded = rows + _uniform(0.1, 0.5) * _smooth_noise(size, 4) > _uniform(-0.3, 0.5)
    else:
        # A house's shadow is slanted and ends in its gable, whereas an array is a rectangle.
        slanted = (across + _uniform(-0.8, 0.8) * along).abs()
        gable = _uniform(10, 35) - _uniform(0, 0.6) * slanted
        shaded = (along > 0) & (along < gable) & (slanted < _uniform(12, 40)) & is_background
    # A shadow is lit by the sky alone, and so is bluer than its surroundings.
    shadow = image * _uniform(0.05, 0.5) + _sky_light()
    return torch.lerp(image, shadow, _blurred(shaded[None].float()))


def _tint_shadows(image: Tensor) -> Tensor:
    """Make the darkest pixels smooth and blue. Many orthophotos render their shadows so, and others black."""
    smooth = _blurred(image)
    darkness = (1.5 - smooth.mean(dim=0) / _uniform(0.14, 0.28)).clamp(0, 1)
    return torch.lerp(image, smooth * _uniform(0.3, 0.9) + _sky_light(), darkness)


def _sky_light() -> Tensor:
    return _uniform(0.03, 0.22) * torch.tensor([_uniform(0.1, 0.6), _uniform(0.5, 0.85), 1]).view(3, 1, 1)


def _change_colours(image: Tensor, jitter: float) -> Tensor:
    image = image.clamp(min=1e-3) ** random_factor(jitter)
    image = torch.lerp(image.mean(dim=0), image, random_factor(jitter))
    image = torch.lerp(image.mean(), image, random_factor(jitter))
    white_balance = torch.tensor([random_factor(jitter / 5) for _ in range(3)]).view(3, 1, 1)
    image = image * white_balance * random_factor(jitter)
    # Haze lifts the blacks and turns them blue, which makes a shadow look like a module.
    return torch.lerp(image, _HAZE, max(0, _uniform(-jitter, jitter) / 2))
