"""The ``model.*`` settings that describe a network. Reading them loads no torch."""

from dataclasses import dataclass, field, fields

from pvlight.checkpoints.card import BUILTIN, Architecture
from pvlight.errors import InputError
from pvlight.geo.ground import check_gsd


@dataclass
class ModelSettings:
    """The ``model.*`` settings. A test holds their defaults to ``conf/model/``, which explains them."""

    name: str = "deeplabv3plus"
    encoder: str = "tu-resnet50.a1_in1k"
    pretrained: bool | str = True
    output_stride: int = 16
    atrous_rates: list[int] = field(default_factory=lambda: [12, 24, 36])
    mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])
    classes: int = 1
    gsd: float | None = None
    weights_key: str | None = None
    decoder_channels: list[int] | None = None

    def __post_init__(self) -> None:
        check_gsd(self.gsd, "model.gsd")
        if self.pretrained not in (True, False, BUILTIN):
            raise InputError(f"model.pretrained must be true, false or {BUILTIN}, not {self.pretrained!r}.")

    def architecture(self) -> Architecture:
        return Architecture(**{one.name: getattr(self, one.name) for one in fields(Architecture)})
