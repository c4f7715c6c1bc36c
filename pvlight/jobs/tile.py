"""``pvlight tile``: cut a labelled data set from orthophotos and polygons."""

from dataclasses import asdict, dataclass

from omegaconf import DictConfig

from pvlight.jobs.printing import print_closing_lines
from pvlight.jobs.settings import ImagerySettings, typed
from pvlight.mapping.data_sets import tile


@dataclass
class TileSettings(ImagerySettings):
    out: str
    labels: str | None
    tile_size: int | None
    group_size_m: float
    seed: int


def run(cfg: DictConfig) -> None:
    tiles = tile(**asdict(typed(TileSettings, cfg)))
    print(tiles)
    following = ["pvlight", "train", tiles.folder, tiles.folder.parent / "run", "experiment=cpu"]
    print_closing_lines([tiles.folder], following)
