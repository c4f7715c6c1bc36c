"""Inputs whose truth is known, and references in float64 NumPy."""

import json
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
import shapely
import torch
from PIL import Image
from rasterio import Affine
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from pvlight import LogitHistogram, Model, NotCalibratedError
from pvlight.calibration.histogram import filled_cells
from pvlight.calibration.record import CalibrationRecord, MethodFit
from pvlight.calibration.scores import OPERATING_POINTS
from pvlight.checkpoints.card import Architecture, ModelCard
from pvlight.checkpoints.torch_file import fingerprint, store_records
from pvlight.inference.torch_backend import TorchNetwork

RELEASED = Path(__file__).parent / "released" / "format-1"
"""Its run/best.ckpt is a real, tiny network, which finds the five arrays of its scene.tif."""
TINY_CHECKPOINT = RELEASED / "run" / "best.ckpt"
TINY_ONNX = RELEASED.with_name("onnx-1") / "model.onnx"
"""The float32 export of that checkpoint."""
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
RESNET18 = Architecture("deeplabv3plus", "tu-resnet18.a1_in1k", 16, [12, 24, 36], **IMAGENET)
TINY_NETWORK = ["model=unet_resnet18", "model.encoder=tu-ghostnet_050", "model.decoder_channels=[8,8,8]"]
"""The architecture of that checkpoint."""
SMALL_RUN = [*TINY_NETWORK, "model.pretrained=false", "data.batch_size=2", "device=cpu"]
FLAT_400 = {"tilt_deg": 0, "module_wp": 400, "module_size_m": (1.722, 1.134)}
"""Assumptions under which 8 × 4 m are 16 modules and 6.4 kWp."""
FLAT_400_FLAGS = ["--tilt", "0", "--module-wp", "400", "--module-size", "1.722,1.134"]
# Here the scale of UTM zone 32 is 1 to within 1e-5, so a map metre is a ground metre.
UTM = Affine(0.1, 0, 680_000, 0, -0.1, 5_400_000)


def drawn(size, temperature=0.5, seed=0, mean=-1.0, spread=2.0):
    """Float32 logits, and labels drawn from σ(z / temperature)."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(mean, spread, size).astype(np.float32)
    return torch.from_numpy(logits), torch.from_numpy(rng.random(size) < expit(logits / temperature)).long()


def histogram_of(logits, target, ignore_index=None):
    histogram = LogitHistogram(ignore_index)
    histogram.update(torch.as_tensor(logits), torch.as_tensor(target))
    return histogram


def counts_of(logits, target):
    return filled_cells(histogram_of(logits, target))


def reference_errors(probabilities, target, n_bins=15):
    """ECE and MCE, bin by bin as they are defined."""
    p, y = np.asarray(probabilities, dtype=np.float64).ravel(), np.asarray(target).ravel()
    gaps, sizes = [], []
    for i in range(n_bins):
        inside = ((p > i / n_bins) | (i == 0)) & (p <= (i + 1) / n_bins)
        if inside.any():
            gaps.append(abs(p[inside].mean() - y[inside].mean()))
            sizes.append(inside.sum())
    return np.average(gaps, weights=sizes), max(gaps)


def save_picture(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels)).save(path, **options)
    return path


def save_raster(path, pixels, transform=UTM, crs="EPSG:25832", valid=None, colorinterp=None, **profile):
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    count, height, width = pixels.shape
    profile |= {"count": count, "height": height, "width": width, "dtype": pixels.dtype}
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(path, "w", transform=transform, crs=crs, **profile) as dataset,
    ):
        if colorinterp:
            dataset.colorinterp = colorinterp
        dataset.write(pixels)
        if valid is not None:
            dataset.write_mask(valid)
    return path


def box_mask(shape=(120, 160), rows=(30, 70), columns=(20, 100)):
    """By default an array of 8 × 4 m at 10 cm."""
    mask = np.zeros(shape, dtype=np.uint8)
    mask[slice(*rows), slice(*columns)] = 1
    return mask


def photo_of(mask):
    """(3, H, W): PV is darker than mid-grey by as much as the ground is lighter."""
    return np.repeat(np.where(mask, 55, 200).astype(np.uint8)[None], 3, axis=0)


class Darkness(torch.nn.Module):
    """A network whose answer is known: +2 on the PV of :func:`photo_of`, and -2 on its ground."""

    def forward(self, images):
        logits = (127.5 - 255 * images.mean(dim=1, keepdim=True)) / 36.25
        # The reader's neutral void colour is not grey, and reads as ground.
        return logits - 255 * (images[:, :1] - images[:, 2:]).abs()


class Wary(Darkness):
    """Like a real network, its answer depends on the whole tile, and on which way is up."""

    def forward(self, images):
        logits = super().forward(images)
        return logits + 0.3 * logits.roll(1, -1) - images.mean(dim=(1, 2, 3), keepdim=True)


def record_for(weights, tta="none", temperature=0.5, threshold=0.5, gsd=0.1):
    thresholds = dict.fromkeys(OPERATING_POINTS, threshold) | {"high-precision": 0.9}
    methods = {
        "temperature": MethodFit({"temperature": temperature}, thresholds),
        "platt": MethodFit({"a": 1.0, "b": -1.0}, dict.fromkeys(OPERATING_POINTS, 0.25)),
        "isotonic": MethodFit({"knots": [[-2, 0.1], [2, 0.7]]}, dict.fromkeys(OPERATING_POINTS, 0.4)),
    }
    return CalibrationRecord(fingerprint(weights), tta, 64, gsd, "temperature", methods, 100, 10, None)


def fake_model(network=None, modes=("none", "d4"), gsd=0.1, synthetic=False, **record):
    """A Model in tiles of 64 px whose network is `Darkness` by default, with T = 0.5 and τ = 0.5."""
    network = TorchNetwork(network or Darkness())
    weights = network.module.state_dict(prefix="segmenter.")
    records = {tta: record_for(weights, tta, gsd=gsd, **record) for tta in modes}
    missing = None if records else NotCalibratedError("It was never validated.")
    return Model(network, ModelCard(RESNET18, 64, gsd, None, synthetic), records, no_records_because=missing)


def save_stub_checkpoint(path, modes=("none", "d4"), gsd=0.1, synthetic=False, **record):
    """All of a checkpoint but the network, for tests of its records and its card."""
    checkpoint = {"state_dict": {"weight": torch.ones(2)}}
    ModelCard(RESNET18, 64, gsd, None, synthetic).store(checkpoint)
    records = [record_for(checkpoint["state_dict"], tta, gsd=gsd, **record) for tta in modes]
    store_records(checkpoint, records, none_because="it was never validated")
    torch.save(checkpoint, path)
    return path


def save_tiles(root, splits=("train", "val"), count=2, size=(64, 64), pv_value=255):
    for split in splits:
        for number in range(count):
            mask = box_mask(size, (8, 24), (4 + number, 28 + number))
            save_picture(
                root / split / "images" / f"{split}{number}-a.png", photo_of(mask).transpose(1, 2, 0)
            )
            save_picture(root / split / "masks" / f"{split}{number}-a.png", mask * np.uint8(pv_value))
    return root


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def flattened(nested, prefix=""):
    """The values of nested dicts, by dotted key."""
    if not isinstance(nested, dict):
        return {prefix[:-1]: nested}
    return {k: v for key, value in nested.items() for k, v in flattened(value, f"{prefix}{key}.").items()}


def read_arrays(path):
    """The polygons and properties of a GeoJSON file, or of a folder's arrays.geojson."""
    features = read_json(path / "arrays.geojson" if path.is_dir() else path)["features"]
    return [shapely.geometry.shape(one["geometry"]) for one in features], [
        one["properties"] for one in features
    ]


def iou(one, other):
    return one.intersection(other).area / one.union(other).area


def blobs(shape=(150, 210), seed=0):
    """Probabilities with arrays of all sizes: around holes, across any border, and touching at corners."""
    rng = np.random.default_rng(seed)
    field = gaussian_filter(rng.normal(size=shape), 4) * 60 - 2
    field[20:30] = field[:, 100:108] = 3  # Wider than any block.
    field[60:90, 30:60] = rng.normal(1, 2, (30, 30))
    return expit(field).astype(np.float32)


def save_sheets(folder, pixels, size=(64, 80), overlap=0, **profile):
    """``pixels`` cut into sheets named by row and column."""
    folder.mkdir(exist_ok=True)
    for top, left in product(*(range(0, n, step) for n, step in zip(pixels.shape[-2:], size, strict=True))):
        part = pixels[..., top : top + size[0] + overlap, left : left + size[1] + overlap]
        name = f"{top // size[0]}_{left // size[1]}.tif"
        save_raster(folder / name, part, UTM * Affine.translation(left, top), **profile)
    return folder


def results(folder):
    """The bytes of arrays.geojson, which must hold some, and the summary."""
    summary = read_json(folder / "summary.json")
    assert summary["arrays"]
    return (folder / "arrays.geojson").read_bytes(), summary


def edit_checkpoint(path, change):
    checkpoint = torch.load(path)
    change(checkpoint)
    torch.save(checkpoint, path)
    return path
