"""Lightning's checkpoints through pvlight's own reader and atomic write."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO

from pvlight.checkpoints.io import Checkpoint, read_checkpoint, write_checkpoint
from pvlight.files import atomic_outputs


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a checkpoint in the system's temporary folder, from where a move can be cut short."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: Any = None) -> None:
        with atomic_outputs(Path(path).parent) as stage:
            write_checkpoint(stage / Path(path).name, checkpoint)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> Checkpoint:
        return read_checkpoint(path)
