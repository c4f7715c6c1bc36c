"""The back end for ONNX Runtime: a network from ``export``, run without torch."""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from threading import BoundedSemaphore
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from pvlight.calibration.record import CalibrationRecord
from pvlight.checkpoints.card import ModelCard
from pvlight.checkpoints.onnx_file import INPUT, LOGITS, OnnxFile, graph_fingerprint
from pvlight.errors import InputError, NotCalibratedError, warn
from pvlight.files import PathLike
from pvlight.inference.network import AUTO, Backend, StoredNetwork

PROBE_SHAPE = (3, 64, 64)
# The probe's logits may differ on average by this share of their range. For the South Tyrol model, the
# runtime's float kernels differ by 0.4%, and OpenVINO's by 0.7%.
_MAX_DRIFT = 0.01
_MAX_VIEWS_AT_ONCE = {"float32": 2, "int8": 4}


class OnnxBackend:
    xp: ModuleType = np
    batch_pixels = 2**22

    def __init__(self, graph: bytes, precision: str, device: str) -> None:
        import onnxruntime

        installed = {_device_name(name): name for name in onnxruntime.get_available_providers()}
        installed.pop("azure", None)  # It calls a web service, and computes nothing itself.
        # An int8 network is calibrated on the CPU's integer kernels, and is no faster elsewhere.
        usual = "cuda" if "cuda" in installed and precision != "int8" else "cpu"
        wanted = {AUTO: usual, "mps": "coreml"}.get(device, device)
        if wanted not in installed:
            raise InputError(
                f"The device {device} is not available to ONNX Runtime here. Use --device "
                f"{' or '.join(installed)}. For cuda, install onnxruntime-gpu in place of onnxruntime."
            )
        if wanted in ("cuda", "tensorrt"):
            onnxruntime.preload_dlls()  # pip puts CUDA's libraries where the system does not look for them.
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Cores that each run a whole view are faster than cores that share every layer. Each view that is
        # running takes memory, so any further cores help with the layers.
        cores = _count_cores()
        self.tiles_at_once = min(cores, _MAX_VIEWS_AT_ONCE[precision]) if wanted == "cpu" else 1
        self._free_runs = BoundedSemaphore(self.tiles_at_once)
        options.intra_op_num_threads = cores - self.tiles_at_once + 1
        options.enable_mem_pattern = False  # It would set memory aside for each size of window.
        # Between two runs, the runtime's threads leave their cores to reading and tracing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(graph, options, [installed[wanted]])
        except Exception as error:  # The runtime's errors have no base class of their own.
            raise InputError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load the model on {wanted}. Upgrade it, or "
                f"export the model again. It says: {str(error)[-200:]}"
            ) from error
        # A provider that lacks its libraries is replaced by the CPU's without an error.
        self.device, self.precision = _device_name(self._session.get_providers()[0]), precision
        if device != AUTO and self.device != wanted:
            raise InputError(
                f"ONNX Runtime cannot start on {wanted}. Check its drivers, or use --device cpu."
            )
        if self.device != wanted:
            warn(f"The device {wanted} is passed over: ONNX Runtime cannot start on it. Check its drivers.")
        self.drift: str | None = None

    def upload(self, values: NDArray[Any]) -> NDArray[np.float32]:
        return values.astype(np.float32, copy=False)

    def download(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        return values

    def __call__(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        batches = np.split(images, len(images)) if self.device == "cpu" else [images]
        # Threads that outlived the call would be missing in a process that is forked later.
        with ThreadPoolExecutor(self.tiles_at_once) as threads:
            return np.concatenate(list(threads.map(self._run_in_turn, batches)))

    def _run_in_turn(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        with self._free_runs:
            return self._run(images)

    def _run(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._session.run(None, {INPUT: images})[0][:, 0]


def _count_cores() -> int:
    """Count the cores to use. OMP_NUM_THREADS limits them, as it does for torch and on Dask's workers."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = re.match(r"[1-9]\d*", os.environ.get("OMP_NUM_THREADS", ""))
    return int(limit[0]) if limit else allowed or 1


def _device_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider").lower()


@dataclass(frozen=True)
class OnnxNetwork:
    """A graph that maps RGB in 0..1 of shape (N, 3, H, W) to logits of shape (N, 1, H, W).

    Attributes:
        probe: The ``rgb`` of a small picture and the ``logits`` that it gave, both in base64.
    """

    graph: bytes
    precision: str
    probe: Mapping[str, str]
    suffix: ClassVar[str] = ".onnx"

    @classmethod
    def probed(cls, graph: bytes, precision: str, rgb: NDArray[np.uint8]) -> Self:
        """Return the network with a probe of ``rgb``, as this machine's CPU computes it."""
        unprobed = cls(graph, precision, {"rgb": b64encode(rgb.tobytes()).decode()})
        return unprobed.calibrated_on(OnnxBackend(graph, precision, "cpu"))

    def calibrated_on(self, backend: Backend) -> Self:
        """Return the network with the probe's logits as ``backend`` computes them."""
        logits = b64encode(self._run_probe(backend).astype("<f4").tobytes()).decode()
        return replace(self, probe={**self.probe, "logits": logits})

    def start(self, device: str, precision: str) -> OnnxBackend:
        backend = OnnxBackend(self.graph, self.precision, device)
        calibrated = np.frombuffer(b64decode(self.probe["logits"]), "<f4")
        difference = np.abs(self._run_probe(backend).ravel() - calibrated).mean()
        if not difference <= _MAX_DRIFT * np.ptp(calibrated) + 1e-4:
            backend.drift = (
                f"This machine's {backend.device} gives other logits than those that were calibrated: they "
                f"differ by {difference:.2g} on average, so the probabilities and the threshold may not "
                "hold. On this machine, run `pvlight calibrate DATA MODEL OUT` with your --tta and --method."
            )
        return backend

    def fingerprint(self) -> str:
        return graph_fingerprint(self.graph)

    def file(self, card: ModelCard, records: Iterable[CalibrationRecord], tta: str) -> OnnxFile:
        weights = self.fingerprint()
        bound = {record.stored_under: replace(record, fingerprint=weights) for record in records}
        return OnnxFile(self.graph, LOGITS, self.precision, self.probe, card, bound, tta)

    def serialize(self, card: ModelCard, records: Iterable[CalibrationRecord], tta: str) -> bytes:
        return self.file(card, records, tta).serialize()

    def _run_probe(self, backend: Backend) -> NDArray[np.float32]:
        rgb = np.frombuffer(b64decode(self.probe["rgb"]), np.uint8).reshape(1, *PROBE_SHAPE)
        return backend(backend.upload(rgb) / 255)


def read_network(path: PathLike) -> StoredNetwork:
    stored = OnnxFile.read(path)
    if stored.output != LOGITS:
        raise InputError(
            f"{path} was exported with --probabilities, for other programs. pvlight needs the logits: "
            "export the checkpoint without that flag."
        )
    network = OnnxNetwork(stored.graph, stored.precision, stored.probe)
    missing = NotCalibratedError("The model was exported without a record. `pvlight calibrate` fits one.")
    return StoredNetwork(
        network, stored.card, stored.records, stored.tta, None if stored.records else missing
    )
