"""Rendering the HTML templates. Text is escaped, and pictures are embedded."""

import base64
import html
import io
import re
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from pvlight.reports.rounding import rough

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render(template: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader("pvlight.reports", "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters |= {"embedded": _embedded, "rough": rough, "code": _code}
    return templates.get_template(template).render(values)


def _code(sentence: str) -> Markup:
    """Set what stands between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))


def framed(page: str) -> str:
    """Wrap a page for a notebook. The frame keeps the page's styles out of the notebook."""
    style = "width: 100%; height: 40rem; border: 0"
    return f'<iframe title="Report" srcdoc="{html.escape(page)}" style="{style}"></iframe>'


def _embedded(picture: "Figure | Image.Image", kind: str = "png") -> str:
    """Return a data URL. Charts are vectors, so that they print sharply."""
    buffer = io.BytesIO()
    if isinstance(picture, Image.Image):
        picture.save(buffer, kind)
    else:
        kind = "svg+xml"
        picture.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
