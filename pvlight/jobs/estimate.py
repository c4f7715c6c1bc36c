"""``pvlight estimate``: a map's true capacity, from its checked plots."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from pvlight.inventory.pvmap import SUMMARY, array_file_names, check_out
from pvlight.jobs.printing import print_closing_lines
from pvlight.jobs.settings import LayerSettings, typed
from pvlight.review.estimating import estimate


@dataclass
class EstimateSettings(LayerSettings):
    map: str
    review: str
    out: str
    formats: list[str]


def run(cfg: DictConfig) -> None:
    settings = typed(EstimateSettings, cfg)
    array_file_names(settings.formats)
    check_out(settings.out, [Path(settings.map, SUMMARY), settings.review])
    pv_map = estimate(settings.map, settings.review, **settings.layers())
    written = pv_map.write(settings.out, settings.formats)
    print(pv_map)
    print_closing_lines(written, ["qgis", written[0]])
