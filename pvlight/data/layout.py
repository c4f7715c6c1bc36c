"""A data set's files: finding its images and masks, splitting its groups, and noting what goes unused.

A data set is a ``manifest.jsonl``, a folder with ``images`` and ``masks`` for each split, or one such pair
without splits. Nothing here depends on what the masks hold.
"""

import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image

from pvlight.errors import InputError, check_choice
from pvlight.geo.ground import check_gsd
from pvlight.geo.locations import PICTURE_SUFFIXES
from pvlight.geo.raster import has_further_bands

SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_SPLIT_OF = {alias: split for split, aliases in SPLITS.items() for alias in aliases}
_MASK_FOLDERS = ("masks", "labels")
MANIFEST = "manifest.jsonl"
HELD_OUT = 0.2
"""The share of the groups that goes to val. The same share goes to test."""


@dataclass(frozen=True)
class Entry:
    """A tile's files and what the manifest says about them, before any pixel is read."""

    image: Path
    mask: Path
    gsd: float | None = None
    group: str | None = None
    ignores_255: bool = False


def list_split(root: Path, split: str | None, mask_suffix: str = "") -> list[Entry]:
    """List the tiles of one split.

    Args:
        root: A manifest, a folder that holds one, or a folder of splits.
        split: The split's name. None lists all tiles of a data set without splits, and no tiles of a data set
            with splits.
    """
    if not root.exists():
        raise InputError(f"There is no data folder {root}. Check the path.")
    manifest = root if root.is_file() else root / MANIFEST
    if manifest.is_file():
        return _from_manifest(manifest, split)
    if split:
        return _from_folder(_subfolder(root, SPLITS[split]), mask_suffix)
    if _subfolders(root, _SPLIT_OF):
        return []
    if _subfolders(root, ["images"]) or _has_pictures(root):
        return _from_folder(root, mask_suffix)
    return []


def split_named(name: str) -> str:
    """Return the usual name of a split, such as `val` for `Validation`."""
    check_choice("--split", name.lower(), _SPLIT_OF)
    return _SPLIT_OF[name.lower()]


def assign_splits(has_pv: Mapping[str, bool], seed: int = 0) -> dict[str, str]:
    """Return the split of each group.

    Groups with PV are assigned separately from the others, so that train, then val, then test gets at least
    one. Groups are ordered by a hash of their names. The result is therefore the same on every machine, and
    few groups change their split when more are added.
    """
    splits: dict[str, str] = {}
    for with_pv in (True, False):
        names = sorted(
            (name for name, own in has_pv.items() if own == with_pv),
            key=lambda name: hashlib.sha256(f"{seed} {name!a}".encode()).digest(),
        )
        val = test = round(HELD_OUT * len(names))
        if with_pv and len(names) == 2:  # Rounding would leave val without PV.
            val = 1
        order = ["val"] * val + ["train"] * (len(names) - val - test) + ["test"] * test
        splits |= dict(zip(names, order, strict=True))
    return splits


def further_bands(entries: Iterable[Entry]) -> Iterator[str]:
    """Yield a warning if some images have bands that are not used."""
    if odd := [one.image for one in entries if has_further_bands(one.image)]:
        yield (
            f"{len(odd)} tiles, such as {odd[0]}, have a fourth band or more, such as infrared. Only their "
            "red, green and blue bands are used."
        )


def check_not_turned(entry: Entry) -> None:
    """Refuse an image that a viewer would turn or mirror differently from its mask."""
    if _orientation(entry.image) != _orientation(entry.mask):
        raise InputError(
            f"{entry.image} has an EXIF rotation that its mask does not share, so the mask may not lie on "
            "it. If the masks were drawn on the upright pictures, save the images upright with "
            "`mogrify -auto-orient`. If not, remove the tag with `exiftool -Orientation=`."
        )


def _from_folder(folder: Path, suffix: str) -> list[Entry]:
    """Pair images with masks, which are in their own folder or, with a suffix, beside the images."""
    before, dot, extension = suffix.rpartition(".")
    if f"{dot}{extension}".lower() in PICTURE_SUFFIXES:  # _label.png means _label.
        suffix = before
    image_folder = folder
    if _subfolders(folder, ["images"]) or not _has_pictures(folder):
        image_folder = _subfolder(folder, ["images"])
    images = _by_stem(image_folder)
    if not images:
        raise InputError(f"{image_folder} holds no images. Add tiles as PNG, JPEG or TIFF.")
    if suffix and not _subfolders(folder, _MASK_FOLDERS):
        mask_folder = image_folder
        mask_files = {stem: path for stem, path in images.items() if stem.endswith(suffix)}
        images = {stem: path for stem, path in images.items() if stem not in mask_files}
    else:
        if not _subfolders(folder, _MASK_FOLDERS):
            _suggest_suffix(images, images)
        mask_folder = _subfolder(folder, _MASK_FOLDERS)
        mask_files = _by_stem(mask_folder)
    masks = {stem.removesuffix(suffix): path for stem, path in mask_files.items() if stem.endswith(suffix)}
    if images.keys() - masks.keys():
        _suggest_suffix(images, mask_files or images, suffix)
    mask_name = f"the same name plus {suffix}" if suffix else "the same name"
    _check_paired(images, masks, f"mask of {mask_name} in {mask_folder}")
    _check_paired(masks, images, f"image of the same name in {image_folder}")
    return [Entry(image, masks[stem]) for stem, image in images.items()]


def _check_paired(files: dict[str, Path], others: dict[str, Path], partner: str) -> None:
    if unpaired := [path for stem, path in files.items() if stem not in others]:
        more = f" (nor do {len(unpaired) - 1} more files)" if len(unpaired) > 1 else ""
        raise InputError(f"{unpaired[0]} has no {partner}{more}. Add it, or remove the file.")


def _suggest_suffix(images: dict[str, Path], masks: dict[str, Path], given: str = "") -> None:
    """Raise an error that names the right suffix, if most masks are named as an image plus one suffix."""
    endings = Counter(stem[n:] for stem in masks for n in range(1, len(stem) + 1) if stem[:n] in images)
    if masks is images:
        del endings[""]
    for ending, count in endings.most_common(1):
        if ending != given and count >= len(masks) / (3 if masks is images else 2):
            example = next(path for stem, path in masks.items() if stem.endswith(ending))
            cure = f"Give data.mask_suffix={ending}" if ending else "Leave out data.mask_suffix"
            raise InputError(f"The masks are named like {example}. {cure} to pair them with their images.")


def _subfolders(parent: Path, names: Collection[str]) -> list[Path]:
    return sorted(path for path in parent.iterdir() if path.name.lower() in names and path.is_dir())


def _subfolder(parent: Path, names: Sequence[str]) -> Path:
    found = _subfolders(parent, names)
    if not found:
        raise InputError(
            f"There is no folder {parent / names[0]}. Lay the tiles out as "
            f"DATA/{{train,val,test}}/{{images,masks}} or DATA/{{images,masks}}, or list them in a "
            f"{MANIFEST}. `pvlight tile` cuts them from an orthophoto and polygons."
        )
    if len(found) > 1:
        raise InputError(f"It is unclear whether to use {found[0]} or {found[1]}. Rename or merge them.")
    return found[0]


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES and not path.name.startswith(".")


def _has_pictures(folder: Path) -> bool:
    return any(map(_is_picture, folder.iterdir()))


def _by_stem(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if _is_picture(path):
            if path.stem in files:
                raise InputError(f"{files[path.stem]} and {path.name} have the same name. Remove one.")
            files[path.stem] = path
    return files


def _from_manifest(manifest: Path, split: str | None) -> list[Entry]:
    entries = []
    has_split = set()
    lines_of: dict[Path, int] = {}
    for number, line in enumerate(manifest.read_bytes().splitlines(), start=1):
        try:
            text = line.decode("utf-8-sig").strip()
            if not text:
                continue
            row_split, entry = _parse_row(json.loads(text), manifest.parent)
            if lines_of.setdefault(entry.image, number) != number:
                raise InputError(f"its image is already listed on line {lines_of[entry.image]}. Remove one.")
            has_split.add(bool(row_split))
            if len(has_split) > 1:
                raise InputError(
                    '"split" is missing in some rows. Give it in every row, or in none for a seeded split.'
                )
            if row_split == split:
                for path in (entry.image, entry.mask):
                    if not path.is_file():
                        raise InputError(f"there is no file {path}. Paths are relative to the manifest.")
                entries.append(entry)
        except InputError as error:
            raise InputError(f"{manifest}, line {number}: {error}") from error
        except ValueError as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "not UTF-8"
            raise InputError(
                f"{manifest}, line {number}: {reason}. Write one JSON object per line, in UTF-8."
            ) from error
    if split and not entries:
        raise InputError(f'{manifest} lists no tile with "split": "{split}". Add some.')
    return entries


def _parse_row(row: object, folder: Path) -> tuple[str | None, Entry]:
    """Return the split and the entry of a manifest's row. Empty text counts as a missing value."""
    if not isinstance(row, dict):
        raise InputError("expected one JSON object per line, with image, mask and split.")
    for key in ("image", "mask"):
        if not isinstance(row.get(key), str):
            raise InputError(f'"{key}" is missing or not text. Every row needs image and mask.')
    image, mask = (folder / row[key].replace("\\", "/") for key in ("image", "mask"))
    stated = {key: str(value) for key, value in row.items() if value not in (None, "")}
    split = stated.get("split", "").strip().lower()
    if split:
        check_choice('"split"', split, _SPLIT_OF)
    try:
        gsd = float(stated["gsd_m"]) if "gsd_m" in stated else None
    except ValueError:
        raise InputError(f'"gsd_m" is {row["gsd_m"]!r}. Give a number of metres, such as 0.2.') from None
    check_gsd(gsd, '"gsd_m"')
    if stated.get("ignore_value", "255").strip() not in ("255", "255.0"):
        raise InputError(f'"ignore_value" is {row["ignore_value"]!r}, but only 255 can be ignored.')
    entry = Entry(image, mask, gsd, stated.get("spatial_group"), ignores_255="ignore_value" in stated)
    return _SPLIT_OF.get(split), entry


def _orientation(path: Path) -> int:
    """Return the EXIF orientation, in which 1 is upright. GDAL reports it for JPEG files only."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Pillow has many errors for files that only GDAL reads, which no viewer turns.
        return 1
    return orientation if orientation in range(2, 9) else 1
