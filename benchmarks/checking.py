"""What a check in the browser costs, and whether it gives the estimate of the Python route.

python -m benchmarks.checking scenes WORK SCENE.tif…    a whole check, with the labels as the person
python -m benchmarks.checking large WORK SCENE.tif      the next plot on a map of 1,000 km², paved with SCENE
python -m benchmarks.checking proposals SCENE.tif…      the outlines that a click on each label proposes

Each SCENE.tif has its labels in SCENE.geojson. Maps are kept in WORK, and made only if they are not there.
It needs Playwright, and Chromium on the PATH.
"""

import shutil
import sys
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
import shapely
from playwright.sync_api import sync_playwright

import pvlight
from benchmarks.sampling import checked, kept_map, labels_of, large_map
from pvlight.review.proposal import propose
from pvlight.review.review import as_review
from tests.review.tab import Tab, start_server

# The guide: correct every false or missed array, and any wrong patch that is half a metre wide and as large
# as two modules. What is smaller than one module is no array.
PATCH_WIDTH_M, PATCH_M2, ARRAY_M2 = 0.5, 3.4, 1.7
AIM_PX = 1.5  # The scatter of a click.
LAPTOP = {"width": 1366, "height": 768}
# From the key to the end of the first frame that has the next plot.
STOPWATCH = """() => {
    const view = document.getElementById("view");
    let pressed, shown = view.dataset.plot;
    window.latencies = [];
    addEventListener("keydown", event => pressed = event.timeStamp, true);
    new MutationObserver(() => {
        if (!view.dataset.plot || view.dataset.plot === shown) return;
        shown = view.dataset.plot;
        requestAnimationFrame(() => setTimeout(() => latencies.push(performance.now() - pressed)));
    }).observe(view, {attributeFilter: ["data-plot"]});
}"""


def parts_of(shape):
    return [part for part in shapely.get_parts(shape) if part.area]


def patches(shape):
    """Return the parts of a wrong area that the guide asks to correct, the largest first."""
    wide = shape.buffer(-PATCH_WIDTH_M / 2, join_style="mitre").buffer(PATCH_WIDTH_M / 2, join_style="mitre")
    found = [part for part in parts_of(wide & shape.buffer(0)) if part.area >= PATCH_M2]
    return sorted(found, key=shapely.area, reverse=True)


def middle_of(shape):
    return shapely.maximum_inscribed_circle(shape).coords[0]


class Person:
    """Sees the labels in the imagery and the outlines on the screen, and corrects what the guide asks for."""

    def __init__(self, tab, labels):
        self.tab, self.labels, self.rng = tab, labels.union_all(), np.random.default_rng(0)
        self.gestures = Counter()

    def check_plot(self):
        self.ground = self.tab.plots.geometry.iloc[self.tab.number - 1]
        self.truth = shapely.union_all(parts_of(self.labels & self.ground))
        self.tab.glance()
        if self.truth.is_empty and self.false_arrays():
            self.gestures["no PV"] += 1
            return self.tab.press("n")
        for _ in range(20):
            if not self.correct_something():
                return self.tab.press("Enter")
        raise RuntimeError(f"Plot {self.tab.number} does not get exact enough.")

    def correct_something(self):
        shown = self.tab.outlined
        if false := self.false_arrays():
            self.remove(false[0])
        elif missed := [one for one in parts_of(self.truth) if self.is_mostly_outside(one, shown)]:
            self.add(missed[0])
        elif too_much := patches(shown - self.truth):
            self.cut(too_much[0], shown)
        elif too_little := patches(self.truth - shown):
            self.draw(too_little[0])
        else:
            return False
        return True

    def false_arrays(self):
        return [one for one in parts_of(self.tab.outlined) if self.is_mostly_outside(one, self.truth)]

    def is_mostly_outside(self, array, others):
        return array.area >= ARRAY_M2 and (array & others).area < 0.25 * array.area

    def remove(self, outline):
        self.gestures["removed"] += 1
        self.tab.click(middle_of(outline))

    def add(self, array):
        """Click the array, and grow or shrink the proposal. If that is far off, undo it and draw."""
        before = self.tab.outlined
        self.click(middle_of(array - before.buffer(0.5) or array))
        for clicks in range(1, 4):
            added = self.tab.outlined - before
            too_much, too_little = (added - self.truth).area, (array - before - added).area
            if too_much + too_little < 0.4 * array.area:
                self.gestures["proposed"] += 1
                return
            action, key = ("shrink", "s") if too_much > too_little else ("grow", "g")
            if clicks == 3 or self.tab.page.is_disabled(f"[data-action={action}]"):
                break
            self.tab.press(key)
        self.gestures["proposal undone"] += 1
        self.tab.press(*"u" * clicks)
        self.draw(array)

    def cut(self, patch, shown):
        """Cut the patch off. If a rectangle would take PV with it, draw the array anew."""
        box = shapely.oriented_envelope(patch)
        if not patches(box & self.truth):
            self.gestures["cut"] += 1
            self.tab.press("x")
            self.click(*box.exterior.coords[:3])
        else:
            self.remove(max(parts_of(shown), key=lambda one: (one & patch).area))
            for array in patches(self.truth - self.tab.outlined):
                self.draw(array)

    def draw(self, shape):
        box = shapely.oriented_envelope(shape)
        if not patches((box & self.ground) - self.truth):
            self.gestures["rectangle"] += 1
            self.tab.press("r")
            self.click(*box.exterior.coords[:3])
        else:
            self.gestures["polygon"] += 1
            self.tab.press("p")
            self.click(*shape.simplify(0.3).exterior.coords[:-1])
            self.tab.press("Enter")

    def click(self, *points):
        self.tab.click(*points + self.rng.normal(0, AIM_PX / self.tab.pixels_per_metre, (len(points), 2)))


@contextmanager
def opened(folder, imagery):
    """Yield a tab with a new check of the map in ``folder``, and the check's folder."""
    with TemporaryDirectory(dir=folder.parent) as out, sync_playwright() as playwright:
        start = time.perf_counter()
        server, address = start_server(folder, out, "--imagery", *imagery)
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            tab = Tab(browser.new_page(viewport=LAPTOP), as_review(out).plots).open(address)
            print(f"The first plot is shown after {time.perf_counter() - start:.0f} s.")
            tab.page.evaluate(STOPWATCH)
            yield tab, Path(out)
        finally:
            server.kill()


def print_latencies(tab):
    times = np.array(tab.page.evaluate("latencies"))
    kinds = tab.plots["kind"].to_numpy()[1 : len(times) + 1]
    for name, own in {"all": times, **{kind: times[kinds == kind] for kind in ("plot", "square")}}.items():
        median, slow = np.percentile(own, [50, 95])
        print(f"The next one, {name}: {median:.0f} ms in the median, and {slow:.0f} ms at the 95% point")


def scenes(work, *images):
    folder, labels = Path(work, "builtin"), labels_of(images)
    pv_map = kept_map(folder, images)
    with opened(folder, images) as (tab, out):
        person, untouched = Person(tab, labels), 0
        for _ in range(len(tab.plots)):
            before = tab.actions
            person.check_plot()
            untouched += tab.actions == before + 1
        tab.page.wait_for_selector("#report", timeout=300_000)
        by_page = pvlight.read_map(out / "estimate").summary
        print(f"{dict(Counter(tab.plots['kind']))}: {tab.actions} keys and clicks. {untouched} took one key.")
        print(dict(person.gestures))
        print_latencies(tab)
    by_script = pvlight.estimate(pv_map, checked(pv_map, labels)).summary
    for name, summary in (("The page", by_page), ("The Python route", by_script)):
        print(f"{name}: {summary['kwp_expected']} kWp, {summary['kwp_interval']}")
    difference = by_page["kwp_expected"] / by_script["kwp_expected"] - 1
    print(f"They differ by {difference:+.1%}. The map had {pv_map.summary['kwp']:.1f} kWp.")


def large(work, image):
    """The imagery is a VRT of 1,024 sheets of 1 km², which are all one file: the scene, repeated."""
    folder, side_px = Path(work, "large"), 6667
    grid = large_map(folder).grid
    with rasterio.open(image) as file:
        pixels = np.tile(file.read([1, 2, 3]), (3, 3))[:, :side_px, :side_px]
        profile = file.profile | {"width": side_px, "height": side_px, "count": 3}
    with rasterio.open(Path(work, "sheet.tif"), "w", **profile) as file:
        file.write(pixels)
    count = int(np.ceil(max(grid.shape) * grid.transform.a / 0.15 / side_px))
    source = (
        '<SimpleSource><SourceFilename relativeToVRT="1">sheet.tif</SourceFilename>'
        '<SourceBand>{0}</SourceBand><SrcRect xOff="0" yOff="0" xSize="{1}" ySize="{1}"/>'
        '<DstRect xOff="{2}" yOff="{3}" xSize="{1}" ySize="{1}"/></SimpleSource>'
    )
    bands = [
        f'<VRTRasterBand dataType="Byte" band="{band}"><ColorInterp>{colour}</ColorInterp>'
        + "".join(source.format(band, side_px, x * side_px, y * side_px) for y, x in np.ndindex(count, count))
        + "</VRTRasterBand>"
        for band, colour in enumerate(("Red", "Green", "Blue"), 1)
    ]
    Path(work, "large.vrt").write_text(
        f'<VRTDataset rasterXSize="{count * side_px}" rasterYSize="{count * side_px}"><SRS>{grid.crs}</SRS>'
        f"<GeoTransform>{grid.transform.c}, 0.15, 0, {grid.transform.f}, 0, -0.15</GeoTransform>"
        f"{''.join(bands)}</VRTDataset>"
    )
    with opened(folder, [Path(work, "large.vrt")]) as (tab, _):
        for _ in range(len(tab.plots) - 1):
            tab.press("Enter")
        print_latencies(tab)


def proposals(*images):
    """Each array that fits into a plot is clicked near its middle."""
    rng, rows = np.random.default_rng(0), []
    for image in images:
        with rasterio.open(image) as file:
            rgb, corner, gsd = file.read([1, 2, 3]), (file.bounds.left, file.bounds.top), file.res[0]
            labels = labels_of([image]).to_crs(file.crs).translate(-corner[0], -corner[1])
        for label in labels[labels.area < 400].scale(1, -1, origin=(0, 0)):
            radius = shapely.maximum_inscribed_circle(label).length
            point = middle_of(label) + rng.uniform(-radius / 2, radius / 2, 2)
            outlines, best = propose(rgb, (gsd, gsd), *point)
            ious = [(one & label).area / (one | label).area for one in outlines]
            rows.append(
                [ious[best], max(ious[max(best - 2, 0) : best + 3]), outlines[best].area / label.area]
            )
    first, resized, area = np.transpose(rows)
    print(f"{len(rows)} arrays. The median proposal has {np.median(area):.2f} times its array's area.")
    for name, ious in (("The click alone", first), ("With up to two of G or S", resized)):
        print(f"{name}: median IoU {np.median(ious):.2f}, and over 0.7 for {np.mean(ious > 0.7):.0%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", pvlight.PvlightWarning)
    {"scenes": scenes, "large": large, "proposals": proposals}[sys.argv[1]](*sys.argv[2:])
