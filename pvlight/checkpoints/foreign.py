"""Finding an smp network's weights in a checkpoint of any origin."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pvlight.checkpoints.io import Checkpoint
from pvlight.errors import InputError

HEADS = ("segmentation_head.0.weight", "segmentation_head.head.4.weight")
"""The key of the last convolution in smp's networks, and in DPT. What precedes it is the network's prefix."""

# This is deep enough for any nesting in use, and stops the recursion if a dict contains itself.
_MAX_DEPTH = 4


def network_weights(checkpoint: Checkpoint, prefix: str | None = None) -> dict[str, Tensor]:
    """Return the network's weights under smp's own keys, however they are nested or prefixed.

    Args:
        prefix: The dotted keys that lead to the network, if the checkpoint holds several networks.
    """
    if prefix is None and "pytorch-lightning_version" in checkpoint:
        checkpoint = {"state_dict": checkpoint.get("state_dict")}
    tensors = dict(_flattened(checkpoint, "", _MAX_DEPTH))
    prefixes = [key.removesuffix(head) for key in tensors for head in HEADS if f".{key}".endswith(f".{head}")]
    if not prefixes:
        raise InputError(
            f"The checkpoint holds no segmentation_models_pytorch network: no key ends in {HEADS[0]}. "
            f"Its first keys are {list(tensors or checkpoint)[:3]}. Save the smp model's state dict."
        )
    chosen = [one for one in prefixes if prefix is None or one.startswith(f"{prefix.rstrip('.')}.")]
    if len(chosen) != 1:
        raise InputError(
            f"The checkpoint holds networks under {', '.join(repr(one.rstrip('.')) for one in prefixes)}. "
            "Choose one with model.weights_key=…"
        )
    return {key.removeprefix(chosen[0]): value for key, value in tensors.items() if key.startswith(chosen[0])}


def _flattened(nested: Mapping, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    for key, value in nested.items():
        if torch.is_tensor(value):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value
        elif isinstance(value, Mapping) and depth:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)
