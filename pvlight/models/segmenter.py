"""smp's DeepLabV3+ behind one contract: RGB in 0..1 to one raw logit per pixel."""

from collections.abc import Mapping
from os import PathLike

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from pvlight.checkpoints.card import Architecture, ModelCard
from pvlight.checkpoints.io import Checkpoint, read_checkpoint
from pvlight.errors import InputError

WEIGHTS_PREFIX = "segmenter.network."
"""Where the smp network's weights lie in a checkpoint's state dict."""


class Segmenter(nn.Module):
    """Maps (N, 3, H, W) in 0..1 to logits (N, 1, H, W), for any H and W."""

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, pretrained: bool = False) -> None:
        super().__init__()
        self.output_stride = architecture.output_stride
        self.register_buffer("mean", torch.tensor(architecture.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(architecture.std).view(3, 1, 1), persistent=False)
        weights = True if architecture.encoder.startswith("tu-") else "imagenet"
        try:
            self.network = smp.DeepLabV3Plus(
                architecture.encoder,
                encoder_weights=weights if pretrained else None,
                encoder_output_stride=architecture.output_stride,
                decoder_atrous_rates=architecture.atrous_rates,
            )
        except Exception as error:  # smp, timm and the hub's client each have errors of their own.
            cure = "Check its name"
            if pretrained:
                cure += " and the connection to huggingface.co, or set model.pretrained=false"
            raise InputError(
                f"Cannot build the encoder {architecture.encoder} ({str(error)[:120]}). {cure}."
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        inputs = (images - self.mean) / self.std
        if height % self.output_stride or width % self.output_stride:
            padding = (0, -width % self.output_stride, 0, -height % self.output_stride)
            inputs = nn.functional.pad(inputs, padding, mode="replicate")
        return self.network(inputs)[..., :height, :width]

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load the smp network's whole state, or name the first keys that differ and load nothing."""
        own = self.network.state_dict()
        differences = [f"{key} is missing" for key in own if key not in weights]
        for key, value in weights.items():
            if key not in own:
                differences.append(f"{key} is unexpected")
            elif value.shape != own[key].shape:
                differences.append(f"{key} has shape {tuple(value.shape)}, not {tuple(own[key].shape)}")
        if differences:
            raise InputError(
                f"The weights do not fit the architecture in {len(differences)} places: "
                f"{'; '.join(differences[:3])}. Use the model that they were trained with."
            )
        self.network.load_state_dict(dict(weights))


def segmenter_of(checkpoint: Checkpoint) -> Segmenter:
    segmenter = Segmenter(ModelCard.of(checkpoint).architecture)
    state = checkpoint.get("state_dict", {})
    segmenter.load_weights({key.removeprefix(WEIGHTS_PREFIX): value for key, value in state.items()})
    return segmenter.eval()


def load_segmenter(path: str | PathLike[str], trust: bool = False) -> nn.Module:
    """The checkpoint's network on the CPU, in eval mode: RGB in 0..1 (N, 3, H, W) to raw logits (N, 1, H, W).

    Args:
        trust: also open a file that holds pickled objects, which can run code.
    """
    return segmenter_of(read_checkpoint(path, trust))
