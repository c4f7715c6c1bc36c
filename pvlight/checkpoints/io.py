"""Reading, writing and fingerprinting checkpoints. Reading one runs no code unless it is trusted."""

import hashlib
import io
import pickle
import re
from collections.abc import Mapping
from typing import Any

import torch

from pvlight.checkpoints.storage import is_onnx, open_file, write_file
from pvlight.errors import InputError
from pvlight.files import PathLike

Checkpoint = dict[str, Any]


def read_checkpoint(path: PathLike, trust: bool = False) -> Checkpoint:
    """Load a checkpoint onto the CPU. Without ``trust``, it may hold only tensors and plain values."""
    if is_onnx(path):
        raise InputError(f"{path} is an ONNX model, and this needs torch's weights. Give its checkpoint.")
    with open_file(path) as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=not trust)
        except Exception as error:  # torch raises many unrelated types for a damaged file.
            pickled = re.search(r"GLOBAL (\S+)", str(error))
            if pickled and isinstance(error, pickle.UnpicklingError):
                raise InputError(
                    f"{path} holds pickled objects ({pickled[1]}), which can run code when opened. "
                    "If you trust its source, pass --trust-checkpoint, or in Python trust_checkpoint=True "
                    "(trust=True in load_calibration and load_segmenter)."
                ) from error
            raise InputError(
                f"{path} is truncated, damaged or not a PyTorch checkpoint. Copy or download it again. "
                "If it is an exported model, its name must end in .onnx."
            ) from error
    if not isinstance(checkpoint, dict):
        raise InputError(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint. Save a state dict.")
    return checkpoint


def serialize(checkpoint: Checkpoint) -> bytes:
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    return buffer.getvalue()


def write_checkpoint(path: PathLike, checkpoint: Checkpoint) -> None:
    # Python writes the file, so that a full disk is an OSError and not an assertion in torch's zip writer.
    write_file(path, serialize(checkpoint))


def fingerprint(state_dict: Mapping[str, Any]) -> str:
    """Return the SHA-256 of the name, type, shape and bytes of every parameter and buffer.

    The result is the same on every device and in every memory layout, with or without ``torch.compile``.
    """
    tensors = {
        name.replace("_orig_mod.", ""): value for name, value in state_dict.items() if torch.is_tensor(value)
    }
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
