"""What ``calibrate`` and ``evaluate`` write and print."""

from pathlib import Path
from typing import Any

from pvlight.audit.figures import AuditFigures
from pvlight.files import write_json
from pvlight.reports.reliability import reliability_diagram
from pvlight.reports.tables import methods_table, points_table

DIAGRAM = "reliability.png"


def write_audit(path: Path, figures: AuditFigures, **audited: Any) -> None:
    """Write the JSON to ``path`` and the diagram beside it. ``audited`` says what the figures are of."""
    write_json(path, audited | figures.to_dict())
    title = f"{audited['split']} split, {audited['tiles']:,} tiles, TTA {audited['tta']}"
    reliability_diagram(figures.scores, title).savefig(path.with_name(DIAGRAM))


def print_audit(figures: AuditFigures) -> None:
    print(methods_table(figures.scores, figures.parameters))
    print(points_table(figures.operating_points | {f"in use ({figures.method})": figures.threshold}))
