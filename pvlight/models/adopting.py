"""Loading a network from a checkpoint, whether pvlight or someone else trained it."""

import logging
from dataclasses import asdict, dataclass, field, fields

from pvlight.checkpoints.card import CARD_KEY, Architecture, ModelCard
from pvlight.checkpoints.foreign import network_weights
from pvlight.checkpoints.io import Checkpoint
from pvlight.geo.ground import check_gsd
from pvlight.models.segmenter import Segmenter, segmenter_with

log = logging.getLogger(__name__)


@dataclass
class ModelSettings:
    """The ``model.*`` settings. A test holds their defaults to ``conf/model/``, which explains them."""

    name: str = "deeplabv3plus"
    encoder: str = "tu-resnet50.a1_in1k"
    pretrained: bool = True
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

    def architecture(self) -> Architecture:
        return Architecture(**{one.name: getattr(self, one.name) for one in fields(Architecture)})


def adopt(checkpoint: Checkpoint, settings: ModelSettings | None) -> tuple[Segmenter, ModelCard]:
    """Return the network and its card. A checkpoint without a card gets a blank one, from ``settings``."""
    if CARD_KEY in checkpoint or settings is None:
        card = ModelCard.of(checkpoint)
        if settings and settings.architecture() != card.architecture:
            log.info("The checkpoint names its own architecture, so the model settings are not used.")
        return segmenter_with(card.architecture, network_weights(checkpoint)), card
    architecture = settings.architecture()
    segmenter = segmenter_with(architecture, network_weights(checkpoint, settings.weights_key))
    assumed = " ".join(f"model.{key}={value}".replace(" ", "") for key, value in asdict(architecture).items())
    log.info("Assuming %s. Weights do not reveal these settings, so set any that differ.", assumed)
    return segmenter, ModelCard(architecture, tile_size=None, gsd=None, group_pattern=None, synthetic=False)
