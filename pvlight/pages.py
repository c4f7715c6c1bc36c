"""What every report is made of: rounded figures, tables, and the HTML templates.

In a page, text is escaped and pictures are embedded.
"""

import base64
import hashlib
import html
import io
import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image
from tabulate import tabulate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def rough(
    value: float, digits: int = 3, scale: float | None = None, rounding: Callable[[float], int] = round
) -> str:
    """Format ``value`` to as many decimals as give ``scale``, by default itself, that many ``digits``."""
    scale = abs(scale or value)
    decimals = min(digits - 1 - math.floor(math.log10(scale)), 1) if scale else 0
    return f"{rounding(round(value * 10**decimals, 6)) / 10**decimals:,.{max(decimals, 0)}f}"


class Table(NamedTuple):
    """A table of formatted cells. The columns after the first ``text_columns`` hold numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    def __str__(self) -> str:
        alignment = ["left"] * self.text_columns + ["right"] * (len(self.headers) - self.text_columns)
        return "\n" + tabulate(self.rows, self.headers, disable_numparse=True, colalign=alignment)


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> Environment:
    # Optimizing a template takes longer than rendering it once.
    loader = PackageLoader("pvlight", "templates")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, optimized=False)
    templates.filters |= {
        "embedded": embedded,
        "rough": rough,
        "code": _code,
        "source": _source,
        "sha256": _sha256,
    }
    return templates


def _source(name: str) -> Markup:
    """Return a script or a style sheet that lies beside the templates."""
    return Markup(files("pvlight.templates").joinpath(name).read_text("utf-8"))


def _sha256(script: str) -> str:
    """Return the name by which a Content-Security-Policy lets this one inline script run."""
    return f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"


def _code(sentence: str) -> Markup:
    """Set what stands between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))


def framed(page: str) -> str:
    """Wrap a page for a notebook. The frame keeps the page's styles out of the notebook."""
    style = "width: 100%; height: 40rem; border: 0"
    return f'<iframe title="Report" srcdoc="{html.escape(page)}" style="{style}"></iframe>'


def embedded(picture: "Figure | Image.Image", kind: str = "png") -> str:
    """Return a data URL. Charts are vectors, so that they print sharply."""
    buffer = io.BytesIO()
    if isinstance(picture, Image.Image):
        picture.save(buffer, kind)
    else:
        kind = "svg+xml"
        picture.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
