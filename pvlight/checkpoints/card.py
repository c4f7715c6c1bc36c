"""The model card, which is a checkpoint's description of its own network, and the built-in model's files."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pvlight import formats
from pvlight.checkpoints.groups import hashed_groups
from pvlight.errors import InputError, check_choice, check_range
from pvlight.files import PathLike

CARD_KEY = "pvlight_model"
MIN_TILE_SIZE, MAX_TILE_SIZE = 32, 4096
# These are all of smp's architectures. A test holds the list to smp's own.
NETWORKS = (
    *("deeplabv3plus", "deeplabv3", "dpt", "fpn", "linknet", "manet"),
    *("pan", "pspnet", "segformer", "unet", "unetplusplus", "upernet"),
)

BUILTIN = "builtin"
"""The word that stands for the built-in model. A file of that name is `./builtin`, or a `Path`."""
BUILTIN_ONNX = Path(__file__).parents[1] / "models" / "builtin" / "model.onnx"
BUILTIN_WEIGHTS = BUILTIN_ONNX.with_name("weights.ckpt")


def weights_path(path: PathLike) -> PathLike:
    """Return the path of the built-in model's checkpoint for the word `builtin`, and any other as it is."""
    return BUILTIN_WEIGHTS if path == BUILTIN else path


@dataclass(frozen=True)
class Architecture:
    """Everything besides the weights that is needed to rebuild a network and get the same logits.

    Attributes:
        output_stride: Used only by the two DeepLab networks.
        atrous_rates: Used only by the two DeepLab networks.
        classes: The number of output channels. With two, the logit is the second minus the first.
        decoder_channels: A U-Net's decoder widths, deepest first. It uses one encoder stage for each.
    """

    name: str
    encoder: str
    output_stride: int
    atrous_rates: list[int]
    mean: list[float]
    std: list[float]
    classes: int = 1
    decoder_channels: list[int] | None = None

    def __post_init__(self) -> None:
        check_choice("model.name", self.name, NETWORKS)
        check_choice("model.classes", str(self.classes), ["1", "2"])
        # timm would treat a name with a colon or a slash as the address of a config to download.
        if not re.fullmatch(r"[\w.-]+", self.encoder):
            raise InputError(f"model.encoder must be an smp encoder's name, not {self.encoder!r}.")
        check_choice("model.output_stride", str(self.output_stride), ["8", "16"])
        if len(self.atrous_rates) != 3 or min(self.atrous_rates) < 1:
            raise InputError(f"model.atrous_rates must be three positive integers, not {self.atrous_rates}.")
        widths = self.decoder_channels
        if widths is not None and not (3 <= len(widths) <= 5 and 1 <= min(widths) <= max(widths) <= 1024):
            raise InputError(f"model.decoder_channels must be 3 to 5 numbers from 1 to 1024, not {widths}.")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0 or max(*self.mean, *self.std) > 1:
            raise InputError("model.mean and model.std each need three RGB values in 0..1, with std above 0.")


@dataclass(frozen=True)
class ModelCard:
    """A description of the network and of the imagery that it expects.

    Attributes:
        gsd: The resolution of the training tiles in metres per pixel, if they stated one.
        synthetic: Whether the network was trained only on the demo's synthetic roofs.
        train_groups: The groups that it was trained on, as far as they are known. They are stored as hashes.
        builtin_version: The version of the built-in model, if these are its weights.
        adaptive_tta: Whether adaptive TTA is known to be as accurate as `d4`, and so takes its place as
            the default.
        gsd_range: The finest and the coarsest imagery on which its accuracy was measured, in metres per
            pixel. Without it, the network is taken to suit imagery near its own `gsd`.
    """

    architecture: Architecture
    tile_size: int | None
    gsd: float | None
    group_pattern: str | None
    synthetic: bool
    train_groups: list[str] = field(default_factory=list)
    builtin_version: str | None = None
    adaptive_tta: bool = False
    gsd_range: list[float] | None = None

    def __post_init__(self) -> None:
        check_range("The tile size", self.tile_size, MIN_TILE_SIZE, MAX_TILE_SIZE)

    def store(self, checkpoint: dict[str, Any]) -> None:
        stored = asdict(self) | {"train_groups": hashed_groups(self.train_groups)}
        checkpoint[CARD_KEY] = formats.MODEL_CARD.stamp(stored)

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> Self:
        """Read the card from a checkpoint, migrating it if it has an earlier format."""
        if CARD_KEY not in checkpoint:
            raise InputError(
                "The checkpoint does not name its architecture. Make one that does with "
                "`pvlight calibrate DATA CHECKPOINT OUT model=deeplabv3plus_resnet50`, or another model."
            )
        try:
            stored = formats.MODEL_CARD.migrate(checkpoint[CARD_KEY])
            stored["architecture"] = Architecture(
                **formats.known_fields(Architecture, stored["architecture"])
            )
            return cls(**formats.known_fields(cls, stored))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The checkpoint's description of its network cannot be read: {str(error).rstrip('.')}. "
                "If the file is damaged, copy it again."
            ) from error
