"""``pvlight sample``: draw the plots of a map that a person should check."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from pvlight.files import check_writable
from pvlight.jobs.printing import print_closing_lines
from pvlight.jobs.settings import typed
from pvlight.review.review import INSTRUCTIONS, review_path
from pvlight.review.sampling import draw_sample


@dataclass
class SampleSettings:
    map: str
    out: str
    plots: int
    seed: int


def run(cfg: DictConfig) -> None:
    settings = typed(SampleSettings, cfg)
    path = review_path(settings.out)
    check_writable(path.parent)
    review = draw_sample(settings.map, settings.plots, settings.seed, extend=path if path.exists() else None)
    review.write(path)
    print(review, "", f"Open {path} in QGIS, over the imagery.", INSTRUCTIONS, sep="\n")
    checked = Path(settings.map).absolute().name + "-checked"
    print_closing_lines(
        [path], ["pvlight", "estimate", settings.map, path, Path(settings.map).parent / checked]
    )
