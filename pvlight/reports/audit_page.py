"""An audit's report: as text for the terminal, and as one HTML file that needs no network."""

import textwrap
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from PIL import Image

from pvlight.reports.array_findings import array_verdict, arrays_table
from pvlight.reports.error_picture import OUTCOMES
from pvlight.reports.html import render
from pvlight.reports.tables import Audit, methods_table, out_of_fold_table, points_table
from pvlight.reports.verdict import verdict


def report_text(audit: Audit) -> str:
    tables = (
        methods_table(audit),
        out_of_fold_table(audit),
        points_table(audit),
        arrays_table(audit["arrays"]),
    )
    sentences = [*verdict(audit), *array_verdict(audit)]
    bullets = (textwrap.fill(one, 110, initial_indent="- ", subsequent_indent="  ") for one in sentences)
    return "\n".join([*(str(table) for table in tables if table), "", *bullets])


def report_page(audit: Audit, charts: Mapping[str, Figure], pictures: Sequence[Sequence[Image.Image]]) -> str:
    """Render the HTML. ``pictures`` has the tiles that are shown for each of the worst groups."""
    return render(
        "audit.html",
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
