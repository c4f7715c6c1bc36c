"""A network with its calibration, and the one way of predicting for which that calibration holds."""

import hashlib
import math
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scaling import METHODS, Scaling
from pvlight.calibration.scores import BEST, OPERATING_POINTS
from pvlight.checkpoints.card import (
    BUILTIN,
    BUILTIN_ONNX,
    BUILTIN_WEIGHTS,
    MAX_TILE_SIZE,
    MIN_TILE_SIZE,
    ModelCard,
)
from pvlight.errors import (
    InputError,
    NotCalibratedError,
    PvlightError,
    check_choice,
    check_range,
    warn,
    warn_each,
)
from pvlight.files import PathLike, check_path, file_sha256, is_onnx, is_url, write_file
from pvlight.inference import onnx_backend
from pvlight.inference.blender import logits_by_mode
from pvlight.inference.existence import ArrayCalibration, array_calibration
from pvlight.inference.network import AUTO, Backend, StoredNetwork
from pvlight.inference.predictor import ADAPTIVE, VIEWS, TilePredictor
from pvlight.models.settings import ModelSettings

# Adaptive TTA adds views where the first one gives a probability above this. It was tuned on the val scenes.
_CANDIDATE_PROBABILITY = 0.2
# Imagery that is coarser than a model's by more than this factor lacks the detail of its calibration data.
_COARSER = 1.25


@dataclass(frozen=True)
class ModelOptions:
    """The keyword arguments of ``load_model``. None leaves a choice to the checkpoint."""

    tta: str | None = None
    tile_size: int | None = None
    method: str | None = None
    threshold: float | str | None = None
    calibrate: bool | None = None
    device: str = AUTO
    precision: str | int = AUTO
    trust_checkpoint: bool = False

    def __post_init__(self) -> None:
        if self.method == AUTO:
            raise InputError("--method auto chooses while it fits. Give it to calibrate or train instead.")
        for flag, value, choices in (("--tta", self.tta, VIEWS), ("--method", self.method, METHODS)):
            if value is not None:
                check_choice(flag, value, choices)
        check_range("--tile-size", self.tile_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
        parse_threshold(self.threshold, OPERATING_POINTS)

    def updated(self, **changes: Any) -> Self:
        """Return these options with every one of ``changes`` that is not None."""
        if unknown := sorted(changes.keys() - vars(self).keys()):
            raise InputError(f"There is no argument {unknown[0]!r}. Check its spelling with help().")
        return replace(self, **{name: value for name, value in changes.items() if value is not None})


def parse_threshold(setting: float | str | None, names: Collection[str]) -> float | str | None:
    """Return a number between 0 and 1, one of ``names``, or None if the setting was left open."""
    if setting is None or setting in names:
        return setting
    try:
        number = float(setting)
    except ValueError:
        number = math.nan
    if not 0 < number < 1:
        choices = f" or one of {', '.join(names)}" if names else ""
        raise InputError(f"--threshold must be a number between 0 and 1{choices}, not {setting!r}.")
    return number


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A network with its calibration, and the way of predicting for which that calibration holds.

    Get one from `load_model`, `train`, `Audit.model` or `Export.model`.
    `vectorize`, `calibrate`, `evaluate` and `export` take it.

    Examples:
        >>> import numpy as np, pvlight
        >>> model = pvlight.load_model("best.ckpt")
        >>> model
        Model(unet on tu-ghostnet_050, tta='d4', tile_size=64, gsd=0.2, method='temperature', threshold=0.62)
        >>> probabilities = model.probabilities(np.full((3, 100, 150), 120, np.uint8))
        >>> probabilities.shape, probabilities.dtype
        ((100, 150), dtype('float32'))
    """

    network: Any  # A TorchNetwork or an OnnxNetwork.
    card: ModelCard
    records: Mapping[str, CalibrationRecord]
    options: ModelOptions = field(default_factory=ModelOptions)
    file: tuple[Path, str] | None = None  # The path and the SHA-256 of the checkpoint that it was read from.
    no_records_because: PvlightError | None = None

    @property
    def tta(self) -> str:
        """The mode of test-time augmentation."""
        return self.options.tta or "d4"

    @property
    def tile_size(self) -> int:
        """The side of the network's input, in pixels."""
        calibrated = self.record and self.record.tile_size
        return self.options.tile_size or calibrated or self.card.tile_size or MIN_TILE_SIZE

    @property
    def gsd(self) -> float | None:
        """The ground resolution that the network works at, in metres per pixel, if it is known."""
        return self.card.gsd

    @property
    def builtin_version(self) -> str | None:
        """The version of the built-in model, or None for any other weights."""
        return self.card.builtin_version

    @cached_property
    def record(self) -> CalibrationRecord | None:
        """The calibration in use, or None if the probabilities are raw."""
        record = self._usable_records.get(self.record_tta) or self._usable_records.get("none")
        if not (method := self.options.method):
            return record
        if record is None:
            raise InputError(
                "--method needs a calibration record. Calibrate the checkpoint, or leave it out."
            )
        check_choice("For this checkpoint, --method", method, record.methods)
        return record.using(method)

    @cached_property
    def threshold(self) -> float:
        """The probability above which a pixel is PV."""
        wanted = parse_threshold(self.options.threshold, OPERATING_POINTS)
        if isinstance(wanted, float):
            return wanted
        if self.record:
            return self.record.methods[self.record.method].thresholds[wanted or BEST]
        if wanted:
            raise InputError(
                f"--threshold {wanted} needs a calibration record. Calibrate first, or give a number."
            )
        return 0.5

    def probabilities(self, rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the calibrated probability of PV for each pixel, as float32 of shape (H, W).

        Args:
            rgb: An image of any size, as uint8 of shape (3, H, W). It is not resampled, so it should
                have the model's ground resolution, `gsd`.
        """
        rgb = np.asarray(rgb)
        if rgb.dtype != np.uint8 or rgb.ndim != 3 or len(rgb) != 3 or not rgb.size:
            raise InputError(
                f"The image must be uint8 of shape (3, H, W), not {rgb.dtype} of shape {rgb.shape}. "
                "An image of shape (H, W, 3) needs .transpose(2, 0, 1)."
            )
        return self.scaling.probabilities(logits_by_mode(self.predictor, rgb)[self.tta])

    def save(self, path: PathLike) -> None:
        """Write the weights and all their records as a file that `load_model` opens.

        Args:
            path: The file to write, such as `model.ckpt`, or a URL that fsspec opens. An exported model
                stays ONNX, and its name must end in `.onnx`.
        """
        if is_onnx(path) != self.is_onnx:
            cure = "" if self.is_onnx else " For an ONNX file, use pvlight.export."
            raise InputError(f"The name of this model's file must end in {self.network.suffix}.{cure}")
        write_file(path, self.serialize())

    @cached_property
    def sha256(self) -> str:
        """The SHA-256 of the checkpoint that was read, or else of the one that `save` writes."""
        return self.file[1] if self.file else hashlib.sha256(self.serialize()).hexdigest()

    @property
    def path(self) -> Path | None:
        """The local file that the model was read from, if there is one."""
        return self.file[0] if self.file else None

    @property
    def is_onnx(self) -> bool:
        return is_onnx(self.network.suffix)

    @property
    def scaling(self) -> Scaling:
        return self.record.scaling(self.record.method) if self.record else Scaling()

    @cached_property
    def predictor(self) -> TilePredictor:
        """The network on its device. It is put there on first use, so never by a cluster's client."""
        backend = self.network.start(self.options.device, str(self.options.precision))
        refine_above = self._harmless_logit() if self.tta == ADAPTIVE else None
        return TilePredictor(backend, self.tile_size, self.tta, refine_above)

    @cached_property
    def array_calibration(self) -> ArrayCalibration:
        return array_calibration(self.record, self.record_tta, self.threshold)

    def for_workers(self) -> "Model":
        """Return a copy to send to other processes. If there is a checkpoint, it holds only the path."""
        network = _NetworkFile(*self.file, self.options.trust_checkpoint) if self.file else self.network
        return replace(self, network=network)

    def cautions(self) -> Iterator[str]:
        """Yield the reasons why this model's probabilities may not be true."""
        if self.no_records_because and self.options.calibrate is None:
            yield f"The probabilities are raw, not calibrated. {self.no_records_because}"
        if (record := self.record) and record.tta is None:
            yield (
                "The calibration was fitted through extract=, to logits that may not be the network's own. "
                "`pvlight calibrate` fits one for this way of predicting."
            )
        elif record and record.tta != self.record_tta:
            yield (
                f"The checkpoint has no record for TTA {self.record_tta}, so the record for no TTA is used. "
                f"`pvlight calibrate --tta {self.record_tta}` fits one."
            )
        if record and record.tile_size not in (None, self.tile_size):
            yield (
                f"The calibration was fitted in tiles of {record.tile_size} px and does not hold for others. "
                f"Leave out --tile-size, or calibrate with --tile-size {self.tile_size}."
            )
        if record and record.unreliable:
            yield f"The calibration is unreliable: {record.unreliable}."
        asked = {"32": "float32"}.get(str(self.options.precision), self.options.precision)
        if self.is_onnx and asked not in (AUTO, self.network.precision):
            yield f"--precision is not used, because the ONNX model was exported in {self.network.precision}."

    def imagery_cautions(self, gsd: float, is_synthetic: bool) -> Iterator[str]:
        """Yield the reasons why this model may not suit imagery of ``gsd`` metres per pixel."""
        yield from self.synthetic_caution(is_synthetic)
        yield from self.resolution_caution(gsd)

    def resolution_caution(self, gsd: float) -> Iterator[str]:
        if self.card.gsd_range:
            finest, coarsest = self.card.gsd_range
            if not finest <= round(gsd, 2) <= coarsest:
                yield (
                    f"The imagery has {gsd:.3g} m per pixel, and the model has been measured only "
                    f"from {finest:g} to {coarsest:g} m. Check a sample before you use its figures."
                )
        elif self.gsd and gsd > _COARSER * self.gsd:
            yield (
                f"The imagery has {gsd:.3g} m per pixel, and the model was calibrated on {self.gsd:.3g} m. "
                "It may miss arrays, so check a sample before you use its figures."
            )

    def synthetic_caution(self, imagery_is_synthetic: bool) -> Iterator[str]:
        if self.card.synthetic and not imagery_is_synthetic:
            yield (
                "This checkpoint was trained on synthetic roofs, and its results on other imagery mean "
                "nothing. Train on labelled tiles of real imagery with `pvlight train`."
            )

    @property
    def record_tta(self) -> str:
        return "d4" if self.tta == ADAPTIVE else self.tta

    @property
    def _usable_records(self) -> Mapping[str, CalibrationRecord]:
        if self.options.calibrate is False:
            return {}
        error = self.no_records_because
        if error and (self.options.calibrate or not isinstance(error, NotCalibratedError)):
            raise error
        return self.records

    def _harmless_logit(self) -> float | None:
        """Return the highest logit of one view that is unlikely to be PV and well below the threshold."""
        logits, plain = np.linspace(-64, 64, 2**16), self._usable_records.get("none")
        one_view = (plain.scaling(plain.method) if plain else Scaling()).probabilities(logits)
        final = self.scaling.probabilities(logits)
        harmless = logits[(one_view <= _CANDIDATE_PROBABILITY) & (final <= self.threshold / 2)]
        return float(harmless[-1]) if len(harmless) else None

    def serialize(self) -> bytes:
        return self.network.serialize(self.card, self.records.values(), self.record_tta)

    def __getstate__(self) -> dict[str, Any]:
        """A running network cannot be pickled. The copy starts its own."""
        return {name: value for name, value in vars(self).items() if name != "predictor"}

    def __repr__(self) -> str:
        architecture = self.card.architecture
        return (
            f"Model({architecture.name} on {architecture.encoder}, tta={self.tta!r}, tile_size="
            f"{self.tile_size}, gsd={self.gsd}, method={self.scaling.method!r}, threshold={self.threshold:g})"
        )


def load_model(
    checkpoint: PathLike = BUILTIN,
    *,
    tta: str | None = None,
    tile_size: int | None = None,
    method: str | None = None,
    threshold: float | str | None = None,
    calibrate: bool | None = None,
    device: str = "auto",
    precision: str | int = "auto",
    trust_checkpoint: bool = False,
) -> Model:
    """Open the built-in model, a checkpoint from `train` or `calibrate`, or an `.onnx` file from `export`.

    Args:
        checkpoint: The path of the file, a URL that fsspec opens, or the word `builtin`.
        tta: The test-time augmentation: `none`, `flips`, `rot4`, `d4` or `adaptive`. By default it is the
            mode that was calibrated last. For the built-in model and its adaptations, `adaptive` takes
            the place of `d4`.
        tile_size: The side of the network's input in pixels. By default it is the calibration's.
        method: `temperature`, `platt` or `isotonic`. By default it is the one that the calibration chose.
        threshold: A probability, or the name of an operating point. By default it is τ*.
        calibrate: True refuses a checkpoint without a record, and False gives raw probabilities. By default
            a missing record gives raw probabilities and a warning.
        device: `cpu`, `cuda` or `mps`. `auto` takes the first of CUDA, MPS and the CPU that can run it.
            For an ONNX model it names an execution provider, and `auto` takes CUDA or the CPU.
            The built-in model is an ONNX model, but runs in torch if you name a GPU or a precision.
        precision: `32`, `bf16` or `16`. `auto` takes half precision where the device has it natively.
            An ONNX model keeps the precision that it was exported in.
        trust_checkpoint: Also open a file that holds pickled objects, which can run code.

    Raises:
        InputError: If the file or an argument cannot be used.
        NotCalibratedError: If `calibrate` is True and the checkpoint has no record for its weights.

    Examples:
        >>> import pvlight
        >>> model = pvlight.load_model("best.ckpt", tta="none", threshold=0.4)
        >>> model.record.tta, model.threshold
        ('none', 0.4)
    """
    options = ModelOptions(tta, tile_size, method, threshold, calibrate, device, precision, trust_checkpoint)
    model = as_model(checkpoint, **vars(options))
    warn_each(model.cautions())
    if drift := model.predictor.backend.drift:  # This also refuses a missing device now, not at first use.
        warn(drift)
    return model


def export_advice(checkpoint: object, data: object) -> str:
    """Return the note for users who map with torch on a CPU."""
    command = shlex.join(["pvlight", "export", str(checkpoint), "OUT", "--int8", "--data", str(data)])
    return f"On a CPU, an exported model maps several times as fast: `{command}`."


def as_model(model: Model | PathLike, settings: ModelSettings | None = None, **options: Any) -> Model:
    """Return what `open_model` does, and refuse options that the model's records cannot serve."""
    model = open_model(model, settings, **options)
    _ = model.threshold
    return model


def open_model(model: Model | PathLike, settings: ModelSettings | None = None, **options: Any) -> Model:
    """Return ``model``, read from its file if it is a path, with the ``options`` that are not None.

    Args:
        settings: The architecture, for a checkpoint that does not name its own.
    """
    if isinstance(model, Model):
        changed = model.options.updated(**options)
        return model if changed == model.options else replace(model, options=changed)
    check_path("The model", model, "a Model")
    chosen = ModelOptions().updated(**options)
    path = _builtin_file(chosen) if model == BUILTIN else model
    stored = _read_network(path, chosen.trust_checkpoint, settings)
    file = None if is_url(path) else (Path(path).absolute(), file_sha256(Path(path)))
    default_tta = ADAPTIVE if stored.card.adaptive_tta and stored.tta == "d4" else stored.tta
    chosen = replace(chosen, tta=chosen.tta or default_tta)
    return Model(stored.network, stored.card, stored.records, chosen, file, stored.no_records_because)


def _builtin_file(options: ModelOptions) -> Path:
    """Return the ONNX file, unless the options ask for a GPU or a precision, which torch provides."""
    needs_torch = options.device in ("cuda", "mps") or options.precision != AUTO
    return BUILTIN_WEIGHTS if needs_torch else BUILTIN_ONNX


def _read_network(path: PathLike, trust: bool, settings: ModelSettings | None) -> StoredNetwork:
    if not is_onnx(path):
        from pvlight.inference import torch_backend  # Mapping with an ONNX model loads no torch.

        return torch_backend.read_network(path, trust, settings)
    if settings:
        raise InputError("An ONNX model describes its own network. Leave out model= and its settings.")
    return onnx_backend.read_network(path)


@dataclass(frozen=True)
class _NetworkFile:
    """Stands in for a network in another process, which reads the checkpoint once for its own hardware."""

    path: Path
    sha256: str
    trust: bool

    @lru_cache(maxsize=1)  # noqa: B019 (keeping the one instance alive is the purpose)
    def start(self, device: str, precision: str) -> Backend:
        if not self.path.is_file() or file_sha256(self.path) != self.sha256:
            raise InputError(f"A worker finds no file, or another, at {self.path}. Put the checkpoint there.")
        return _read_network(self.path, self.trust, None).network.start(device, precision)
