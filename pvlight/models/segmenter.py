"""The networks of segmentation_models_pytorch (smp) with one raw logit per pixel, and loading them."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pvlight.checkpoints.card import CARD_KEY, Architecture, ModelCard, weights_path
from pvlight.checkpoints.torch_file import HEADS, Checkpoint, network_weights, read_checkpoint
from pvlight.errors import InputError
from pvlight.files import PathLike
from pvlight.models.settings import ModelSettings

log = logging.getLogger(__name__)

# PAN halves its deepest features, at a sixteenth of the input, three more times.
_SMALLEST_INPUT = {"pan": 128}


class Segmenter(nn.Module):
    """Maps (N, 3, H, W) in 0..1 to logits (N, 1, H, W), for any H and W."""

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, pretrained: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(architecture.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(architecture.std).view(3, 1, 1), persistent=False)
        options: dict[str, Any] = {"classes": architecture.classes, "encoder_weights": None}
        if pretrained:
            options["encoder_weights"] = True if architecture.encoder.startswith("tu-") else "imagenet"
        if architecture.name.startswith("deeplab"):
            options["encoder_output_stride"] = architecture.output_stride
            options["decoder_atrous_rates"] = architecture.atrous_rates
        if architecture.name.startswith("unet") and (widths := architecture.decoder_channels):
            options |= {"decoder_channels": widths, "encoder_depth": len(widths)}
        if architecture.name == "dpt":  # Its vision transformer would otherwise take one input size only.
            options["dynamic_img_size"] = True
        self.smallest_input = _SMALLEST_INPUT.get(architecture.name, 1)
        try:
            self.network = smp.create_model(architecture.name, architecture.encoder, **options)
        except Exception as error:  # smp, timm and the hub's client each have errors of their own.
            cure = f"Check its name and that it suits {architecture.name}"
            if pretrained:
                cure += ", and the connection to huggingface.co, or set model.pretrained=false"
            raise InputError(
                f"Cannot build the encoder {architecture.encoder} ({str(error)[:120]}). {cure}."
            ) from error
        # DPT halves its grid of patches once more.
        self.stride = self.network.encoder.output_stride * (2 if architecture.name == "dpt" else 1)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        inputs = (images - self.mean) / self.std
        right, below = (max(-side % self.stride, self.smallest_input - side) for side in (width, height))
        if right or below:
            inputs = nn.functional.pad(inputs, (0, right, 0, below), mode="replicate")
        logits = self.network(inputs)[..., :height, :width]
        return logits if logits.shape[1] == 1 else logits.diff(dim=1)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load the smp network's whole state, or name the first keys that differ and load nothing."""
        own = self.network.state_dict()
        differences = [f"{key} is missing" for key in own if key not in weights][:2]
        differences += [f"{key} is unexpected" for key in weights if key not in own][:2]
        differences += [
            f"{key} has shape {tuple(value.shape)}, not {tuple(own[key].shape)}"
            for key, value in weights.items()
            if key in own and value.shape != own[key].shape
        ][:2]
        if differences:
            raise InputError(
                f"The weights do not fit the model: {'; '.join(differences)}. {_cure(weights, own)}"
            )
        self.network.load_state_dict(dict(weights))


def _cure(weights: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> str:
    from_timm, wants_timm = (any(key.startswith("encoder.model.") for key in keys) for keys in (weights, own))
    if from_timm and not wants_timm:
        return "Their encoder is timm's: use a model= without _smp, or a model.encoder starting with tu-."
    if wants_timm and not from_timm:
        return "Their encoder is smp's own: append _smp to model=, or use a model.encoder without tu-."
    for head in HEADS:
        if head in weights and head in own and len(weights[head]) != len(own[head]):
            return f"Their head has {len(weights[head])} channels: model.classes takes 1 or 2."
    return "Set model= or model.name and model.encoder to what they were trained with."


def segmenter_with(architecture: Architecture, weights: Mapping[str, Tensor]) -> Segmenter:
    with torch.random.fork_rng(
        devices=[]
    ):  # The initial weights must not use up the caller's random numbers.
        segmenter = Segmenter(architecture)
    segmenter.load_weights(weights)
    return segmenter.eval()


def load_segmenter(path: PathLike, trust: bool = False) -> nn.Module:
    """Return a checkpoint's bare network, on the CPU and in eval mode.

    The network maps RGB in 0..1 of shape (N, 3, H, W) to raw logits of shape (N, 1, H, W). For tiling,
    test-time augmentation and calibration too, use `load_model`.

    Args:
        path: A checkpoint that `train` or `calibrate` wrote, or the word `builtin`.
        trust: Also open a file that holds pickled objects, which can run code.

    Examples:
        >>> import torch, pvlight
        >>> pvlight.load_segmenter("best.ckpt")(torch.rand(2, 3, 64, 64)).shape
        torch.Size([2, 1, 64, 64])
    """
    checkpoint = read_checkpoint(weights_path(path), trust)
    return segmenter_with(ModelCard.of(checkpoint).architecture, network_weights(checkpoint))


@torch.no_grad()
def folded(network: nn.Module) -> nn.Module:
    """Return a copy in eval mode on the CPU, with each batch norm folded into the convolution before it.

    The pairs are found by the order in which the modules are registered. A few encoders run their modules in
    another order. A trial input detects this, and the copy is then returned without folding.
    """
    plain = deepcopy(network).cpu().eval()
    fast = deepcopy(plain)
    leaves = [(name, module) for name, module in fast.named_modules() if not list(module.children())]
    pairs = [
        (name, convolution, norm_name, norm)
        for (name, convolution), (norm_name, norm) in pairwise(leaves)
        if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d
        if convolution.out_channels == norm.num_features
    ]
    for name, convolution, norm_name, norm in pairs:
        fast.set_submodule(name, fuse_conv_bn_eval(convolution, norm))
        fast.set_submodule(norm_name, nn.Identity())
    trial = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    return fast if pairs and torch.allclose(fast(trial), plain(trial), rtol=1e-3, atol=1e-3) else plain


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
