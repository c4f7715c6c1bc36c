"""The checking page in a browser's tab, worked by real keys and clicks. The benchmark uses it too."""

import re
import subprocess
import sys
import time

import numpy as np
import shapely

GLANCE_S = 0.5  # Nobody looks at a plot for less.
_ACCEPTING = ("Enter", " ", "n", "Accept", "No PV here")
_SETTLED = """() => document.getElementById("saved").textContent === "Saved"
    && (!document.getElementById("result").hidden || document.getElementById("view").ariaBusy === "false")"""
_DRAWN = """() => {
    const view = document.getElementById("view"), {left, top} = view.getBoundingClientRect();
    const paths = ["ground", "outlines"].map(id => document.getElementById(id).getAttribute("d"));
    return [Number(view.dataset.plot), [left, top], ...paths];
}"""


def start_server(*arguments):
    """Run `pvlight check` in a process of its own. Return the process and the address that it printed."""
    command = [sys.executable, "-m", "pvlight", "check", *map(str, arguments), "--no-browser"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    return process, next(line.strip() for line in process.stdout if "http://" in line)


class Tab:
    """A Playwright ``page`` that shows a review's ``plots``. Points are in their system, with north up.

    Attributes:
        actions: How many keys, clicks and drags there were.
        waits: After each, wait until it is saved and shown.
    """

    def __init__(self, page, plots):
        self.page, self.plots, self.actions, self.waits = page, plots, 0, True
        self._acted = time.monotonic()

    def open(self, address):
        self.page.goto(address)
        self.settle()
        if self.page.is_visible("#guide"):
            self.press("Escape")
        self._acted = time.monotonic()
        return self

    def settle(self):
        self.page.wait_for_function(_SETTLED, polling=10)

    def press(self, *keys):
        for key in keys:
            if key in _ACCEPTING:
                self.glance()
            self.page.keyboard.press(key)
            self.count()

    def glance(self):
        """Look at what the last action has brought."""
        time.sleep(max(0, self._acted + GLANCE_S - time.monotonic()))

    def push(self, label):
        if label in _ACCEPTING:
            self.glance()
        self.page.get_by_role("button", name=label).click()
        self.count()

    def click(self, *points):
        for pixels in self.on_screen(points):
            self.page.mouse.click(*pixels)
            self.count()

    def drag(self, start, end):
        start, end = self.on_screen([start, end])
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=2)
        self.page.mouse.up()
        self.count()

    @property
    def number(self):
        return self.page.evaluate(_DRAWN)[0]

    @property
    def outlined(self):
        """The area inside the outlines that are drawn."""
        origin, scale, path = self._drawn()
        rings = [shapely.Polygon((ring - origin) / scale) for ring in _rings(path)]
        area = shapely.Polygon()
        for ring in shapely.make_valid(rings, method="structure", keep_collapsed=False):
            area ^= ring
        return area

    @property
    def pixels_per_metre(self):
        return self._drawn()[1][0]

    def on_screen(self, points):
        origin, scale, _ = self._drawn()
        corner = self.page.evaluate(_DRAWN)[1]
        return (np.array(points) * scale + origin + corner).tolist()

    def _drawn(self):
        """Return the pixel of the map's origin, the pixels per unit, and the path of the outlines."""
        number, _, ground, outlines = self.page.evaluate(_DRAWN)
        pixels = np.concatenate(_rings(ground))
        west, south, east, north = self.plots.geometry.iloc[number - 1].bounds
        scale = np.ptp(pixels, axis=0) / (east - west, south - north)
        return pixels.min(axis=0) - scale * (west, north), scale, outlines

    def count(self):
        """Count an action, and wait for its effect."""
        self.actions += 1
        if self.waits:
            self.settle()
        self._acted = time.monotonic()


def _rings(path):
    return [np.array(re.split("[L,]", ring), float).reshape(-1, 2) for ring in re.findall("M(.*?)Z", path)]
