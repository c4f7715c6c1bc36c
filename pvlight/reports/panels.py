"""A grid of small square panels, one for each class."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# In inches. A fixed layout is drawn several times as fast as one that matplotlib works out.
_PANEL, _GAP, _LEFT, _BOTTOM, _TOP = 1.6, 0.35, 0.75, 1.0, 0.7
_MIN_COLUMNS, _NAME_LENGTH = 3, 24


def panel_grid(names: Sequence[str], title: str, xlabel: str, ylabel: str) -> tuple[Figure, list[Axes]]:
    """Return a figure with a panel from 0 to 1 for each name, and with room for a legend below."""
    columns = max(_MIN_COLUMNS, math.ceil(math.sqrt(len(names))))
    rows, pitch = math.ceil(len(names) / columns), _PANEL + _GAP
    width, height = _LEFT + columns * pitch, _BOTTOM + rows * pitch - _GAP + _TOP
    figure, panels = Figure(figsize=(width, height), dpi=100), []
    for position, name in enumerate(names):
        row, column = divmod(position, columns)
        left, bottom = _LEFT + column * pitch, _BOTTOM + (rows - 1 - row) * pitch
        axes = figure.add_axes((left / width, bottom / height, _PANEL / width, _PANEL / height))
        ticks = [0, 0.5, 1]
        is_lowest = position + columns >= len(names)
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=ticks if is_lowest else [], yticks=[] if column else ticks)
        short = name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 1] + "…"
        axes.set_title(short, fontsize="medium", y=1, pad=3, parse_math=False)
        panels.append(axes)
    figure.suptitle(title, y=1 - 0.12 / height, parse_math=False)
    figure.supxlabel(xlabel, y=0.48 / height, fontsize="medium")
    figure.supylabel(ylabel, x=0.1 / width, y=(height + _BOTTOM - _TOP) / 2 / height, fontsize="medium")
    return figure, panels
