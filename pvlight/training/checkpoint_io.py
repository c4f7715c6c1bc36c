"""A Lightning plugin that reads checkpoints with pvlight's reader and writes them atomically."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO

from pvlight.checkpoints.io import Checkpoint, read_checkpoint, write_checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Stages each checkpoint in its destination folder, so that saving it is atomic.

    Lightning stages it in the system's temporary folder, and a move from there can be interrupted.
    """

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: Any = None) -> None:
        write_checkpoint(path, checkpoint)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> Checkpoint:
        return read_checkpoint(path)
