"""Finding a split's images and masks, in folders or in a manifest."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pvlight.errors import InputError, check_choice
from pvlight.geo.ground import check_gsd

SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_SPLIT_OF = {alias: split for split, aliases in SPLITS.items() for alias in aliases}
_SUFFIXES = {".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_MANIFEST = "manifest.jsonl"


@dataclass(frozen=True)
class Entry:
    """A tile as it is listed, before any pixel is read."""

    image: Path
    mask: Path
    gsd: float | None = None
    group: str | None = None


def list_split(root: Path, split: str) -> list[Entry]:
    """``root`` is a manifest, a folder with one, or a folder of splits."""
    check_choice("--split", split.lower(), _SPLIT_OF)
    split = _SPLIT_OF[split.lower()]
    if not root.exists():
        raise InputError(f"There is no data folder {root}. Check the path.")
    manifest = root if root.is_file() else root / _MANIFEST
    return _from_manifest(manifest, split) if manifest.is_file() else _from_folders(root, split)


def _from_folders(root: Path, split: str) -> list[Entry]:
    folder = _subfolder(root, SPLITS[split])
    image_folder, mask_folder = _subfolder(folder, ["images"]), _subfolder(folder, ["masks", "labels"])
    images, masks = _by_stem(image_folder), _by_stem(mask_folder)
    if not images:
        raise InputError(f"{image_folder} holds no images. Add tiles as PNG, JPEG or TIFF.")
    for files, others, what, where in (
        (images, masks, "mask", mask_folder),
        (masks, images, "image", image_folder),
    ):
        if unpaired := [path for stem, path in files.items() if stem not in others]:
            more = f" (nor have {len(unpaired) - 1} more files)" if len(unpaired) > 1 else ""
            raise InputError(
                f"{unpaired[0]} has no {what} of the same name in {where}{more}. Add it, or remove the file."
            )
    return [Entry(image, masks[stem]) for stem, image in images.items()]


def _subfolder(parent: Path, names: Iterable[str]) -> Path:
    names = list(names)
    found = sorted(path for path in parent.iterdir() if path.is_dir() and path.name.lower() in names)
    if not found:
        raise InputError(
            f"There is no folder {parent / names[0]}. "
            f"Lay the tiles out as DATA/{{train,val,test}}/{{images,masks}}, or list them in a {_MANIFEST}."
        )
    if len(found) > 1:
        raise InputError(f"Both {found[0]} and {found[1]} could be meant. Rename or merge one.")
    return found[0]


def _by_stem(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith("."):
            if path.stem in files:
                raise InputError(f"{files[path.stem]} and {path.name} have the same name. Remove one.")
            files[path.stem] = path
    return files


def _from_manifest(manifest: Path, split: str) -> list[Entry]:
    entries = []
    lines_of: dict[Path, int] = {}
    for number, line in enumerate(manifest.read_bytes().splitlines(), start=1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            row_split, entry = _parse_row(json.loads(text), manifest.parent)
            if lines_of.setdefault(entry.image, number) != number:
                raise InputError(f"its image is already listed on line {lines_of[entry.image]}. Remove one.")
            if row_split == split:
                for path in (entry.image, entry.mask):
                    if not path.is_file():
                        raise InputError(f"there is no file {path}. Paths start at the manifest's folder.")
                entries.append(entry)
        except InputError as error:
            raise InputError(f"{manifest}, line {number}: {error}") from error
        except ValueError as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "not UTF-8"
            raise InputError(
                f"{manifest}, line {number}: {reason}. Write one JSON object per line, in UTF-8."
            ) from error
    if not entries:
        raise InputError(f'{manifest} lists no tile with "split": "{split}". Add some.')
    return entries


def _parse_row(row: object, folder: Path) -> tuple[str, Entry]:
    if not isinstance(row, dict):
        raise InputError("expected one JSON object per line, with image, mask and split.")
    for key in ("image", "mask", "split"):
        if not isinstance(row.get(key), str):
            raise InputError(f'"{key}" is missing or not text. Every row needs image, mask and split.')
    split = row["split"].strip().lower()
    check_choice('"split"', split, _SPLIT_OF)
    gsd, group = (None if row.get(key) == "" else row.get(key) for key in ("gsd_m", "spatial_group"))
    try:
        gsd = None if gsd is None else float(str(gsd))
    except ValueError:
        raise InputError(f'"gsd_m" is {gsd!r}. Give a number of metres, such as 0.2.') from None
    check_gsd(gsd, '"gsd_m"')
    image, mask = (folder / row[key].replace("\\", "/") for key in ("image", "mask"))
    return _SPLIT_OF[split], Entry(image, mask, gsd, None if group is None else str(group))
