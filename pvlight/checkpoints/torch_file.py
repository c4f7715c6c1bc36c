"""Torch checkpoints: reading and writing them, and the weights and calibration records inside.

Reading a checkpoint runs no code unless it is trusted. A record is bound to the weights that it was fitted
to by their fingerprint.
"""

import hashlib
import io
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pvlight import formats
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scalers import weight_checksums
from pvlight.checkpoints.card import CARD_KEY, weights_path
from pvlight.checkpoints.groups import stored_record
from pvlight.checkpoints.onnx_file import OnnxFile
from pvlight.errors import InputError, NotCalibratedError
from pvlight.files import PathLike, is_onnx, open_file, write_file

Checkpoint = dict[str, Any]

RECORDS_KEY = "pvlight_calibration"
HEADS = ("segmentation_head.0.weight", "segmentation_head.head.4.weight")
"""The key of the last convolution in smp's networks, and in DPT. What precedes it is the network's prefix."""

# This is deep enough for any nesting in use, and stops the recursion if a dict contains itself.
_MAX_DEPTH = 4
_BY_COMMAND = "run `pvlight calibrate DATA CHECKPOINT OUT`"
_BY_CALLBACK = "call Trainer.validate with a CalibrationCallback and then Trainer.save_checkpoint"


def load_calibration(path: PathLike, tta: str = "none", trust: bool = False) -> CalibrationRecord:
    """Read the calibration record from a checkpoint.

    A record is returned only if it was fitted to exactly the weights that the checkpoint holds.

    Args:
        path: A checkpoint that was saved with a `CalibrationCallback`, or by `pvlight calibrate`, or an
            `.onnx` file from `pvlight export`. It may be a URL that fsspec opens, such as
            `s3://bucket/best.ckpt`, or `builtin` for the network that `load_segmenter("builtin")` gives.
        tta: The test-time augmentation that your logits are computed with: `none`, `flips`, `rot4` or `d4`.
            Each mode has its own record. A record whose mode is unknown is found under `none`.
        trust: Whether to open a file that holds pickled objects, which can run code.

    Returns:
        The record, whose `probabilities` and `mask` apply the calibration to raw logits of any shape.

    Raises:
        NotCalibratedError: If there is no record for these weights and this mode. The message says why.
        InputError: If the file is missing or damaged, or holds pickled objects and is not trusted.

    Examples:
        >>> import torch
        >>> from pvlight import load_calibration
        >>> record = load_calibration("best.ckpt", tta="d4")
        >>> record.tta, record.tile_size
        ('d4', 64)
        >>> record.probabilities(torch.zeros(2, 64, 64)).shape
        torch.Size([2, 64, 64])
    """
    path = weights_path(path)
    if is_onnx(path):
        records, advice = OnnxFile.read(path).records, _BY_COMMAND
    else:
        checkpoint = read_checkpoint(path, trust)
        records, advice = stored_records(checkpoint), _advice(checkpoint)
    if tta not in records:
        modes = [
            f"tta={mode!r}" if record.tta else "an unknown mode, which is read without tta="
            for mode, record in records.items()
        ]
        others = f", only for {' and '.join(modes)}" if modes else ""
        option = "--tta MODE" if advice == _BY_COMMAND else "the callback's tta="
        raise NotCalibratedError(
            f"The checkpoint has no calibration record for tta={tta!r}{others}. To get one, {advice}, and "
            f"name the mode with {option}."
        )
    return records[tta]


def read_checkpoint(path: PathLike, trust: bool = False) -> Checkpoint:
    """Load a checkpoint onto the CPU. Without ``trust``, it may hold only tensors and plain values."""
    if is_onnx(path):
        raise InputError(f"{path} is an ONNX model, and this needs torch's weights. Give its checkpoint.")
    with open_file(path) as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=not trust)
        except Exception as error:  # torch raises many unrelated types for a damaged file.
            if isinstance(error, ImportError) or str(error).startswith("Can't get attribute"):
                missing = re.sub(r" from '.*'| \(.*\)", "", str(error))  # This drops a module's path.
                raise InputError(
                    f"{path} holds an object whose class cannot be imported here: {missing}. Install that "
                    "module in the version that saved it, or save only the state dict where it is installed."
                ) from error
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
    """Return the bytes of the checkpoint's file."""
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    return buffer.getvalue()


def write_checkpoint(path: PathLike, checkpoint: Checkpoint) -> None:
    """Write a checkpoint whole or not at all, to a path or a URL."""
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
        values = tensor.detach().cpu().to_dense().contiguous().view(-1)
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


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


def store_records(
    checkpoint: Checkpoint,
    records: Iterable[CalibrationRecord],
    *,
    tta: str | None = None,
    none_because: str | None = None,
) -> None:
    """Replace the checkpoint's records.

    Args:
        tta: The TTA mode that later jobs use by default.
        none_because: The reason to report to the user if there are no records.
    """
    by_mode = {record.stored_under: stored_record(record) for record in records}
    checkpoint[RECORDS_KEY] = formats.RECORD_SET.stamp(
        {"records": by_mode, "tta": tta, "none_because": none_because}
    )


def stored_tta(checkpoint: Checkpoint) -> str | None:
    """Return the TTA mode that was calibrated last. Call this only after ``stored_records`` has succeeded."""
    return checkpoint[RECORDS_KEY].get("tta")


def stored_head(checkpoint: Checkpoint) -> tuple[str, int] | None:
    """Return the task and the number of channels that the checkpoint's records name, if it has any."""
    with suppress(AttributeError, KeyError, TypeError):
        for record in checkpoint[RECORDS_KEY]["records"].values():
            return record.get("task", "binary"), record.get("channels", 1)
    return None


def stored_records(checkpoint: Checkpoint) -> dict[str, CalibrationRecord]:
    """Return the records that match the checkpoint's weights, by TTA mode. Raise if there are none."""
    if RECORDS_KEY not in checkpoint:
        if "pytorch-lightning_version" in checkpoint and "optimizer_states" not in checkpoint:
            raise _not_calibrated(checkpoint, "it was saved with weights only, which skips every callback")
        raise _not_calibrated(checkpoint, "it was not saved by a Trainer with a CalibrationCallback")
    try:
        entry = formats.RECORD_SET.migrate(checkpoint[RECORDS_KEY])
        records = [CalibrationRecord.from_dict(stored) for stored in entry["records"].values()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint's calibration cannot be read: {str(error).rstrip('.')}. "
            f"To get a new one, {_advice(checkpoint)}."
        ) from error
    if not records:
        raise _not_calibrated(checkpoint, entry.get("none_because") or "none was fitted")
    state = checkpoint.get("state_dict", {})
    weights, checksums = fingerprint(state), weight_checksums(state)
    current = {
        record.stored_under: replace(record, checksums=checksums)
        for record in records
        if record.fingerprint == weights
    }
    if not current:
        raise _not_calibrated(checkpoint, "its weights were changed after the record was fitted")
    return current


def _flattened(nested: Mapping, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    for key, value in nested.items():
        if torch.is_tensor(value):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value
        elif isinstance(value, Mapping) and depth:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)


def _not_calibrated(checkpoint: Checkpoint, reason: str) -> NotCalibratedError:
    return NotCalibratedError(
        f"The checkpoint has no calibration record, because {reason}. To get one, {_advice(checkpoint)}."
    )


def _advice(checkpoint: Checkpoint) -> str:
    """Return how to calibrate a checkpoint. The command is only for pvlight's own, binary networks."""
    return _BY_COMMAND if CARD_KEY in checkpoint else _BY_CALLBACK
