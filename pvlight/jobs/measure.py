"""``pvlight measure``: the modules and the capacity of polygons that come from elsewhere."""

from dataclasses import dataclass

from omegaconf import DictConfig

from pvlight.inventory.given_polygons import measure
from pvlight.inventory.pvmap import array_file_names, check_out
from pvlight.jobs.printing import print_closing_lines
from pvlight.jobs.settings import MeasuringSettings, typed


@dataclass
class MeasureSettings(MeasuringSettings):
    out: str
    polygons: str
    source_crs: str | None


def run(cfg: DictConfig) -> None:
    options = typed(MeasureSettings, cfg).keywords()
    out, formats = options.pop("out"), options.pop("formats")
    array_file_names(formats)
    check_out(out, [options["polygons"].partition("|")[0], options["zones"], options["buildings"]])
    pv_map = measure(**options)
    written = pv_map.write(out, formats)
    print(pv_map)
    print_closing_lines(written, ["qgis", written[0]])
