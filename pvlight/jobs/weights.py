"""Taking on weights, whether pvlight trained them or someone else did."""

import logging
from dataclasses import asdict, dataclass, fields

from pvlight.checkpoints.card import CARD_KEY, Architecture, ModelCard
from pvlight.checkpoints.foreign import network_weights
from pvlight.checkpoints.io import Checkpoint
from pvlight.errors import InputError
from pvlight.geo.ground import check_gsd
from pvlight.models.segmenter import Segmenter, segmenter_of

log = logging.getLogger(__name__)


@dataclass
class ModelSettings:
    name: str
    encoder: str
    pretrained: bool
    output_stride: int
    atrous_rates: list[int]
    mean: list[float]
    std: list[float]
    classes: int
    gsd: float | None
    weights_key: str | None
    decoder_channels: list[int] | None = None

    def __post_init__(self) -> None:
        check_gsd(self.gsd, "model.gsd")

    def architecture(self) -> Architecture:
        return Architecture(**{field.name: getattr(self, field.name) for field in fields(Architecture)})


def adopt(
    checkpoint: Checkpoint, model: ModelSettings | None
) -> tuple[Segmenter, Architecture, ModelCard | None]:
    """A checkpoint that describes itself is believed, and has a card. For any other, ``model`` is."""
    if CARD_KEY in checkpoint:
        card = ModelCard.of(checkpoint)
        if model and model.architecture() != card.architecture:
            log.info(
                "The checkpoint names its own architecture, which takes the place of the model settings."
            )
        return segmenter_of(checkpoint), card.architecture, card
    if model is None:
        raise InputError(
            "The checkpoint does not name its architecture. Add the one that it was trained with, such as "
            "model=deeplabv3plus_resnet50, or model=deeplabv3plus_resnet50_smp for smp's plain resnet50."
        )
    architecture = model.architecture()
    segmenter = Segmenter(architecture)
    segmenter.load_weights(network_weights(checkpoint, model.weights_key))
    assumed = " ".join(f"model.{key}={value}".replace(" ", "") for key, value in asdict(architecture).items())
    log.info(
        "Assuming %s. Weights do not reveal stride, rates or normalization: set any that differ.", assumed
    )
    return segmenter, architecture, None
