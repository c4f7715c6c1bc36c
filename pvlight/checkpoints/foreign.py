"""Finding an smp network's weights in a checkpoint of any origin."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pvlight.checkpoints.io import Checkpoint
from pvlight.errors import InputError

HEAD = "segmentation_head.0.weight"
"""The last convolution of smp's networks. What stands before this key is the network's prefix."""

# Deep enough for any wrapping in use, and an end to a dict that holds itself.
_MAX_DEPTH = 4


def network_weights(checkpoint: Checkpoint, prefix: str | None = None) -> dict[str, Tensor]:
    """The weights under smp's own keys, however they are nested or prefixed.

    Args:
        prefix: the dotted keys that lead to the network, for a checkpoint that holds several.
    """
    if prefix is None and "pytorch-lightning_version" in checkpoint:
        checkpoint = {"state_dict": checkpoint.get("state_dict")}
    tensors = dict(_flattened(checkpoint, "", _MAX_DEPTH))
    found = [key.removesuffix(HEAD) for key in tensors if f".{key}".endswith(f".{HEAD}")]
    if not found:
        raise InputError(
            f"The checkpoint holds no network of segmentation_models_pytorch: no key ends in {HEAD}. "
            f"Its first keys are {list(tensors or checkpoint)[:3]}. Save the smp model's state dict."
        )
    chosen = [one for one in found if prefix is None or one.startswith(f"{prefix.rstrip('.')}.")]
    if len(chosen) != 1:
        raise InputError(
            f"The checkpoint holds networks under {', '.join(repr(one.rstrip('.')) for one in found)}. "
            "Choose one with model.weights_key=…"
        )
    return {key.removeprefix(chosen[0]): value for key, value in tensors.items() if key.startswith(chosen[0])}


def _flattened(nested: Mapping, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    for key, value in nested.items():
        if torch.is_tensor(value):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value
        elif isinstance(value, Mapping) and depth:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)
