"""An audit as one HTML file that needs no network."""

import base64
import io
from collections.abc import Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from pvlight.reports.array_findings import array_verdict, arrays_table
from pvlight.reports.tables import Audit, methods_table, out_of_fold_table, points_table
from pvlight.reports.error_picture import OUTCOMES
from pvlight.reports.verdict import verdict


def report_page(audit: Audit, charts: Mapping[str, Figure], pictures: Sequence[Sequence[Image.Image]]) -> str:
    """``pictures`` are those of the tiles that each of the audit's worst groups names."""
    templates = Environment(
        loader=PackageLoader("pvlight.reports", "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["embedded"] = _embedded
    return templates.get_template("report.html").render(
        audit=audit,
        verdict=verdict(audit),
        methods=methods_table(audit),
        out_of_fold=out_of_fold_table(audit),
        points=points_table(audit),
        arrays=arrays_table(audit["arrays"]),
        array_verdict=array_verdict(audit),
        charts=charts,
        pictures=pictures,
        outcomes=OUTCOMES,
    )


def _embedded(picture: Figure | Image.Image) -> str:
    """A data URL. Charts are vectors, so that they print sharply."""
    buffer = io.BytesIO()
    if isinstance(picture, Figure):
        kind = "svg+xml"
        picture.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    else:
        kind = "png"
        picture.save(buffer, "png")
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
