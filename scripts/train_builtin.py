"""Train the built-in model again, through pvlight's own training.

    python scripts/train_builtin.py DATA WORK

DATA holds the folders `california`, `jiangsu`, `no-pv` and `bern`, which docs/model-card.md describes.
Bern has a register of plants but no masks, so networks label it, and the register says which of their labels
to believe. Each stage writes a folder in WORK, and takes under half an hour on one core. After an
interruption, the same command goes on from the last epoch. The last step replaces the package's two files.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy import ndimage

import pvlight
from pvlight.checkpoints.card import BUILTIN_ONNX, BUILTIN_WEIGHTS
from pvlight.inference.allocator import keep_freed_memory

VERSION = "1"
GSD = {"california": 0.3, "jiangsu": 0.1, "no-pv": 0.3, "bern": 0.2}
MEASURED_GSD = [0.05, 0.4]
CHIP_PX, CHIPS_A_SIDE = 125, 3
IGNORED = 255
# A plant that is larger than this may run off its chip.
LARGEST_WHOLE_KWP = 25
# Many plants from this year on were built after the flight.
FIRST_UNSURE_YEAR = 2023
# These are mean probabilities of a shape. They were chosen by looking at the chips of Bern's train split.
POSSIBLE, LIKELY, SURE = 0.72, 0.82, 0.9
# In Bern's imagery, what is darker than this grey value is a shadow.
DARKEST_MODULE = 27

# These are each stage's overrides of `experiment=builtin`. The first has seen no all-black modules.
FIRST = ["data.dark_modules=0.35", "data.pasted_arrays=0.25"]
TEACHER = [
    "model.encoder=tu-convnext_tiny.fb_in22k",
    "encoder_lr_factor=0.1",
    "data.pasted_arrays=0.05",
    "data.dark_modules=0.15",
    "trainer.limit_train_batches=250",
    "trainer.check_val_every_n_epoch=8",
]
STUDENT = [
    "data.pasted_arrays=0.03",
    "data.dark_modules=0.1",
    "data.shadows=0.25",
    "data.crops_on_pv=0.45",
    "data.crops_on_errors=0.3",
    "trainer.limit_train_batches=250",
    "trainer.check_val_every_n_epoch=7",
]
# In small crops, every pixel sees the padding at the crop's edge. Larger ones prepare for whole tiles.
LARGER_CROPS = [
    "data.crop_size=128",
    "data.batch_size=6",
    "optimizer.learning_rate=8e-4",
    "freeze_norms_after=0",
]
LARGER_CROPS += ["data.shadows=0.35", "data.dark_modules=0.05", "data.pasted_arrays=0"]
LARGEST_CROPS = [
    "data.crop_size=192",
    "data.batch_size=4",
    "optimizer.learning_rate=3e-4",
    "data.crops_on_pv=0.35",
]


def implied_area_m2(plants: pd.DataFrame) -> pd.Series:
    """Return the area from above that each plant's power implies, with its year's modules on a 25° roof."""
    year = (plants.first_year + plants.last_year) / 2
    wp_per_m2 = np.interp(year, [2010, 2022], [140, 200])
    return 1000 * plants.kwp / wp_per_m2 * np.cos(np.radians(25))


def manifest_row(image: Path, mask: Path, source: str, split: str) -> dict:
    group = f"{source}-{split}-{image.stem.split('-')[0]}"
    row = {"image": str(image), "mask": str(mask), "split": split}
    return row | {"gsd_m": GSD[source], "spatial_group": group, "ignore_value": IGNORED}


def labelled_rows(data: Path, work: Path) -> list[dict]:
    """List the tiles of the sets that people labelled, with their masks rewritten as 0 and 1."""
    rows = []
    for source in ("california", "jiangsu", "no-pv"):
        for split in ("train", "val"):
            for image in sorted((data / source / split / "images").glob("*.jpg")):
                mask = work / "masks" / source / split / f"{image.stem}.png"
                if not mask.exists():
                    mask.parent.mkdir(parents=True, exist_ok=True)
                    if source == "no-pv":
                        is_pv = np.zeros(Image.open(image).size[::-1], bool)
                    else:
                        is_pv = np.array(Image.open(data / source / split / "masks" / mask.name)) > 0
                    Image.fromarray(is_pv.astype(np.uint8)).save(mask)
                rows.append(manifest_row(image, mask, source, split))
    return rows


@torch.inference_mode()
def predict_chips(checkpoint: Path, chips: np.ndarray, turns: int) -> np.ndarray:
    """Return the probabilities of chips (N, H, W, 3), from the mean logits of so many quarter turns."""
    network = pvlight.load_segmenter(checkpoint).to(memory_format=torch.channels_last)
    probabilities = []
    for batch in torch.from_numpy(chips).split(8):
        images = batch.permute(0, 3, 1, 2) / 255
        views = [network(images.rot90(turn, (2, 3))).rot90(-turn, (2, 3)) for turn in range(turns)]
        probabilities.append(torch.stack(views).mean(dim=0)[:, 0].sigmoid().half())
    return torch.cat(probabilities).numpy()


class Shapes:
    """A chip's connected shapes, with each one's mean probability and its share of the plant's area."""

    def __init__(self, is_pv: np.ndarray, probabilities: np.ndarray, plant: Any) -> None:
        self._labels, count = ndimage.label(ndimage.binary_opening(is_pv, np.ones((3, 3))))
        self.sureness = ndimage.mean(probabilities.astype(np.float32), self._labels, np.arange(1, count + 1))
        self.shares = np.bincount(self._labels.ravel())[1:] * GSD["bern"] ** 2 / plant.implied_area_m2

    def pixels(self, chosen: np.ndarray) -> np.ndarray:
        return np.r_[False, chosen][self._labels]

    def surest(self, least_sureness: float) -> np.ndarray:
        """Choose shapes from the surest down, as long as each brings their area nearer to the plant's."""
        chosen, share = np.zeros(len(self.shares), bool), 0.0
        for index in np.argsort(-self.sureness):
            if self.sureness[index] < least_sureness or abs(share + self.shares[index] - 1) >= abs(share - 1):
                break
            chosen[index] = True
            share += self.shares[index]
        return chosen

    def fit_the_plant(self, chosen: np.ndarray) -> bool:
        return bool(0.75 < self.shares[chosen].sum() < 1.35)


def as_mask(is_pv: np.ndarray, is_ignored: np.ndarray) -> np.ndarray:
    return np.where(is_ignored & ~is_pv, IGNORED, is_pv).astype(np.uint8)


def doubtful(probabilities: np.ndarray, is_pv: np.ndarray) -> np.ndarray:
    """Return the pixels that may be PV, apart from the thin rims of the arrays."""
    return ndimage.binary_opening((probabilities > 0.05) & ~is_pv, np.ones((4, 4)))


def cautious_mask(chip: np.ndarray, probabilities: np.ndarray, plant: Any) -> np.ndarray | None:
    """Return the mask of a weak network if the register bears it out, or else None.

    Once the surest shapes have the plant's area, the others are shadows and roofs, unless they are sure
    enough to be a neighbour's PV.
    """
    is_lit = ndimage.uniform_filter(chip.mean(axis=2), 5) > DARKEST_MODULE
    shapes = Shapes((probabilities > 0.5) & is_lit, probabilities, plant)
    is_whole = plant.kwp <= LARGEST_WHOLE_KWP
    shows_nothing = shapes.shares[shapes.sureness > POSSIBLE].sum() < 0.15
    if plant.first_year > FIRST_UNSURE_YEAR and is_whole and shows_nothing:
        return as_mask(np.zeros_like(is_lit), shapes.pixels(shapes.sureness > LIKELY))
    chosen = shapes.surest(SURE if plant.first_year >= FIRST_UNSURE_YEAR else LIKELY)
    is_pv = shapes.pixels(chosen)
    if shapes.fit_the_plant(chosen):
        return as_mask(is_pv, shapes.pixels(shapes.sureness > SURE))
    if not is_whole and is_pv.mean() > 0.2:
        return as_mask(is_pv, doubtful(probabilities, is_pv))
    return None


def trusting_mask(chip: np.ndarray, probabilities: np.ndarray, plant: Any) -> np.ndarray:
    """Return the mask of a strong network. The register decides only about its unsure shapes."""
    shapes = Shapes(probabilities > 0.5, probabilities, plant)
    is_sure, is_likely = shapes.sureness > SURE, shapes.sureness > LIKELY
    shows_nothing = shapes.shares[is_likely].sum() < 0.15
    if plant.first_year > FIRST_UNSURE_YEAR and shows_nothing:
        return as_mask(shapes.pixels(is_sure), shapes.pixels(is_likely))
    chosen = shapes.surest(LIKELY if plant.first_year >= FIRST_UNSURE_YEAR else POSSIBLE)
    is_pv = shapes.pixels(chosen | is_sure)
    if shapes.shares[chosen | is_sure].sum() > 0.8:
        return as_mask(is_pv, shapes.pixels(is_likely))
    return as_mask(is_pv, doubtful(probabilities, is_pv))


def label_bern(data: Path, checkpoint: Path, out: Path, turns: int, mask_of: Callable) -> list[dict]:
    """Label Bern's train and val chips, and lay the believable ones out in squares the size of a tile."""
    listing = out / "rows.json"
    if listing.exists():
        return json.loads(listing.read_text())
    out.mkdir(exist_ok=True)
    register = pd.read_csv(data / "bern" / "register.csv")
    register["implied_area_m2"] = implied_area_m2(register)
    rows = []
    for split in ("train", "val"):
        plants = register[register.split == split]
        chips = np.stack([np.array(Image.open(data / "bern" / name).convert("RGB")) for name in plants.image])
        saved = out / f"{split}.npy"
        if not saved.exists():
            np.save(saved, predict_chips(checkpoint, chips, turns))
        masks = map(mask_of, chips, np.load(saved), plants.itertuples())
        kept = [np.dstack([chip, mask]) for chip, mask in zip(chips, masks, strict=True) if mask is not None]
        print(f"Bern {split}: {len(kept)} of {len(chips)} chips are kept.", flush=True)
        count, side = len(kept) // CHIPS_A_SIDE**2, CHIPS_A_SIDE * CHIP_PX
        grids = np.reshape(
            kept[: count * CHIPS_A_SIDE**2], (count, CHIPS_A_SIDE, CHIPS_A_SIDE, *kept[0].shape)
        )
        for number, square in enumerate(grids.swapaxes(2, 3).reshape(count, side, side, 4)):
            image, mask = out / f"{split}{number}.png", out / f"{split}{number}-mask.png"
            Image.fromarray(square[..., :3]).save(image, compress_level=1)
            Image.fromarray(square[..., 3]).save(mask)
            rows.append(manifest_row(image, mask, "bern", split))
    listing.write_text(json.dumps(rows))
    return rows


def write_manifest(path: Path, rows: list[dict]) -> Path:
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def train_stage(out: Path, rows: list[dict], steps: int, *overrides: str) -> Path:
    """Train for so many steps, and return the last checkpoint. Val only shows progress, so a part serves."""
    if not (out / "done").exists():
        train = [row for row in rows if row["split"] == "train"]
        val = [row for row in rows if row["split"] == "val"][::16]
        manifest = write_manifest(out.with_suffix(".jsonl"), train + val)
        length = [f"trainer.max_steps={steps}", "trainer.max_epochs=-1"]
        resume = f"resume={(out / 'last.ckpt').exists()}"
        pvlight.train(manifest, out, ["experiment=builtin", *length, resume, *overrides])
        (out / "done").touch()
    return out / "last.ckpt"


def as_builtin(model: pvlight.Model) -> pvlight.Model:
    """Note what docs/model-card.md measures. The groups are named by this script, and match no user's."""
    card = replace(
        model.card, train_groups=[], builtin_version=VERSION, adaptive_tta=True, gsd_range=MEASURED_GSD
    )
    records = {tta: replace(record, groups=[]) for tta, record in model.records.items()}
    return replace(model, card=card, records=records, options=replace(model.options, tta="d4"))


def ship(checkpoint: Path, rows: list[dict], work: Path) -> None:
    """Calibrate the weights on the whole of val, quantize them, and write both files into the package."""
    train = [row for row in rows if row["split"] == "train"][::8]  # Quantizing reads only a few tiles.
    manifest = write_manifest(work / "shipped.jsonl", train + [row for row in rows if row["split"] == "val"])
    model = pvlight.load_model(checkpoint, calibrate=False, tta="d4", device="cpu", precision=32)
    # Crops on PV are drawn far more often than PV occurs, and only a bias can undo that.
    audit = pvlight.calibrate(manifest, model, method="platt")
    audit.write(work / "audit")
    print(audit)
    as_builtin(audit.model).save(BUILTIN_WEIGHTS)

    exported = pvlight.export(audit.model, work / "int8", int8=True, data=manifest)
    print(exported)
    as_builtin(exported.model).save(BUILTIN_ONNX)


def main(data: Path, work: Path) -> None:
    keep_freed_memory()
    work.mkdir(parents=True, exist_ok=True)
    labelled = labelled_rows(data, work)
    first = train_stage(work / "first", labelled, 2000, *FIRST)
    bern = label_bern(data, first, work / "first-labels", turns=1, mask_of=cautious_mask)
    teacher = train_stage(work / "teacher", labelled + bern, 2000, *TEACHER)
    bern = label_bern(data, teacher, work / "teacher-labels", turns=2, mask_of=trusting_mask)
    student = train_stage(work / "student", labelled + bern, 7000, f"init={first}", *STUDENT)
    larger = [*STUDENT, *LARGER_CROPS]
    student = train_stage(work / "larger", labelled + bern, 4500, f"init={student}", *larger)
    student = train_stage(work / "largest", labelled + bern, 1400, f"init={student}", *larger, *LARGEST_CROPS)
    ship(student, labelled + bern, work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    main(arguments.data.resolve(), arguments.work.resolve())
