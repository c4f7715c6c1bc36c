"""A predictor as a few plain values, from which another process builds it."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock

from pvlight.checkpoints.io import file_sha256, read_checkpoint
from pvlight.errors import InputError
from pvlight.models.devices import choose_device, choose_dtype
from pvlight.inference.predictor import Predictor
from pvlight.models.segmenter import segmenter_of

_loading = Lock()


@dataclass(frozen=True)
class Recipe:
    """Calling it gives the predictor, which is built once per process, for that process's hardware."""

    checkpoint: Path
    sha256: str
    trust: bool
    tile_size: int
    tta: str
    refine_above: float
    device: str
    precision: str

    def __call__(self) -> Predictor:
        with _loading:
            return _build(self)


@lru_cache(maxsize=1)
def _build(recipe: Recipe) -> Predictor:
    if not recipe.checkpoint.is_file() or file_sha256(recipe.checkpoint) != recipe.sha256:
        raise InputError(
            f"A worker finds no file, or another, at {recipe.checkpoint}. Put the checkpoint there."
        )
    network, device = (
        segmenter_of(read_checkpoint(recipe.checkpoint, recipe.trust)),
        choose_device(recipe.device),
    )
    dtype = choose_dtype(recipe.precision, fastest_on=device)
    return Predictor(network, recipe.tile_size, recipe.tta, device, dtype, recipe.refine_above)
