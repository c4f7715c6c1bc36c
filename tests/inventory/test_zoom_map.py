"""The report's map, in Chromium. A place is found by its metres from the scene's top left corner."""

import base64
import io
import json
import zlib

import numpy as np
import pytest
import shapely
from PIL import Image
from playwright.sync_api import expect

import pvlight
from pvlight.inventory.backdrop import Backdrop
from pvlight.inventory.zoom_map import zoom_map
from tests.helpers import FLAT_400, box_mask, fake_model, photo_of, save_raster
from tests.review.town import area, frame

MARKUP = "</script><img src=x onerror=alert(1)> `Süd` <!--"
WIDTH_M, HEIGHT_M = 64, 48
FIRST, SECOND = (6, 5), (48, 33)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("report"), (10 * HEIGHT_M, 10 * WIDTH_M)
    image = save_raster(folder / "a.tif", photo_of(box_mask(shape) | box_mask(shape, (300, 360), (400, 560))))
    zones = frame([area(0, 0, 32, 48), area(32, 0, 64, 48)], name=[MARKUP, "007"])
    options = {"zones": zones, "zone_field": "name", "title": MARKUP, **FLAT_400}
    pvlight.vectorize(image, fake_model(), tta="none", **options).write(folder / "map")
    return (folder / "map/report.html").as_uri()


@pytest.fixture
def page(browser, report):
    """The open report, which must stay silent and ask for nothing."""
    page, noise = browser.new_page(viewport={"width": 700, "height": 900}, has_touch=True, offline=True), []
    page.on("console", lambda message: noise.append(message.text))
    page.on("pageerror", noise.append)
    page.on("request", lambda one: one.url == report or one.url.startswith("data:") or noise.append(one.url))
    page.goto(report)
    page.locator("canvas").scroll_into_view_if_needed()
    yield page
    page.close()
    assert noise == []


def on_screen(page, place, zoom=1, about=(WIDTH_M / 2, HEIGHT_M / 2)):
    """Where a place is, after zooming from the whole map about another. The scene fills the canvas."""
    box = page.locator("canvas").bounding_box()
    metres = np.add(about, zoom * np.subtract(place, about))
    return ((box["x"], box["y"]) + metres * box["width"] / WIDTH_M).tolist()


def clicked(page, x, y):
    page.mouse.click(x, y)
    return page.locator("#popup strong").text_content() if page.locator("#popup").is_visible() else None


def test_a_click_shows_an_arrays_figures_and_names_stay_text(page):
    assert clicked(page, *on_screen(page, FIRST)) == "Array 1"
    figures = dict(
        zip(*(page.locator(f"#popup {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True)
    )
    assert [figures[label] for label in ("Capacity (kWp)", "Modules", "Area (m²)", "Zone")] == [
        "6.4",
        "16",
        "32",
        MARKUP,
    ]
    assert clicked(page, *on_screen(page, (20, 20))) is None
    assert page.title() == page.locator("h1").text_content() == MARKUP
    assert page.locator("#go-to option").all_text_contents()[1:] == [MARKUP, "007"]
    assert page.locator("time").get_attribute("datetime").startswith("20")
    # The canvas shows the dark array and the light ground where they lie.
    shot = Image.open(io.BytesIO(page.locator("canvas").screenshot())).convert("L")
    greys = [
        shot.getpixel((x * shot.width // WIDTH_M, y * shot.height // HEIGHT_M)) for x, y in (SECOND, (48, 40))
    ]
    assert greys == pytest.approx([55, 200], abs=5)


def test_the_map_outlasts_a_moment_without_any_width(page):
    for display in ("none", ""):
        page.locator("#map").evaluate(
            "(map, display) => { map.style.display = display; dispatchEvent(new Event('resize')); }", display
        )
    page.locator("canvas").scroll_into_view_if_needed()
    assert clicked(page, *on_screen(page, FIRST)) == "Array 1"


def test_a_small_laptop_shows_the_whole_map_and_the_figures_of_an_array(page):
    page.set_viewport_size({"width": 1280, "height": 620})
    page.locator("canvas").evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
    page.click("#whole")
    box = page.locator("canvas").bounding_box()
    from_middle = np.subtract(SECOND, (WIDTH_M / 2, HEIGHT_M / 2)) * box["height"] / HEIGHT_M
    middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    assert clicked(page, *(middle + from_middle).tolist()) == "Array 2"
    for part in ("canvas", "#popup"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)


def test_the_wheel_a_drag_a_pinch_and_the_buttons_move_the_map(page):
    def is_second_array_at(x, y):
        found = clicked(page, x, y)
        page.keyboard.press("Escape")
        page.locator("#whole").click()
        return found == "Array 2"

    # Each gesture brings the array to where the whole map has none.
    assert not is_second_array_at(*on_screen(page, SECOND, 2, (60, 45)))
    page.mouse.move(*on_screen(page, (60, 45)))
    page.mouse.wheel(0, -250)
    assert is_second_array_at(*on_screen(page, SECOND, 2, (60, 45)))

    page.mouse.move(*on_screen(page, (40, 25)))
    page.mouse.down()
    page.mouse.move(*on_screen(page, (20, 15)), steps=3)
    page.mouse.up()
    assert is_second_array_at(*on_screen(page, (28, 23)))

    (x, y), touch = on_screen(page, (52, 42)), page.context.new_cdp_session(page)
    for kind, apart in (("touchStart", 30), ("touchMove", 45), ("touchMove", 60), ("touchEnd", 0)):
        fingers = [{"x": x + side * apart, "y": y} for side in (-1, 1) if apart]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    assert is_second_array_at(*on_screen(page, SECOND, 2, (52, 42)))

    for button in ("#zoom-in", "#zoom-in", "#zoom-out"):
        page.locator(button).click()
    assert is_second_array_at(*on_screen(page, (44, 33), 2))
    page.locator(".cards img").first.click()
    assert is_second_array_at(*on_screen(page, (WIDTH_M / 2, HEIGHT_M / 2)))


def test_the_page_fits_a_phone_and_a4_and_has_a_picture_without_scripts(page, browser, report):
    for width, media in ((360, "screen"), (670, "print")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    expect(page.locator("#zoom-in")).to_be_hidden()
    assert b"/MediaBox [0 0 594.9" in page.pdf(prefer_css_page_size=True)
    plain = browser.new_page(java_script_enabled=False)
    plain.goto(report)
    expect(plain.locator("#still img")).to_be_visible()
    expect(plain.locator("canvas")).to_be_hidden()


def test_a_click_on_a_far_part_zooms_to_it(browser, tmp_path):
    arrays = frame([area(x, 0, x + 8, 4) for x in (0, 30_000, 60_000)])
    (tmp_path / "report.html").write_text(pvlight.measure(arrays).report, "utf-8")
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    page.locator("canvas").click()
    expect(page.locator("#popup")).to_be_hidden()
    page.locator("canvas").click()
    expect(page.locator("#popup strong")).to_have_text("Array 2")


def test_with_less_room_outlines_become_rectangles_before_the_smallest_arrays_go(monkeypatch):
    monkeypatch.setattr("pvlight.inventory.zoom_map._KEPT_CORNERS", 100)
    radii = np.random.default_rng(0).uniform(2, 9, 400)
    pv_map = pvlight.measure(
        frame(area(20 * n, 0, 20 * n, 0).envelope.centroid.buffer(r) for n, r in enumerate(radii))
    )
    grid, arrays = pv_map.grid, pv_map.arrays
    arrays = arrays.set_geometry(grid.to_pixels(arrays.geometry.to_numpy(), arrays.crs))
    backdrop = Backdrop.blank(np.array([shapely.box(*arrays.total_bounds)]), grid)
    versions = []
    for room in (200_000, 12_000, 4_000):
        data = zoom_map(arrays, None, None, pv_map.summary, grid, backdrop, room).data
        assert len(json.dumps(data)) < room + 300
        versions.append(json.loads(zlib.decompress(base64.b64decode(data["features"]))))
    full, plain, largest = versions
    assert (len(full["names"]), set(full["shapes"]["corners"])) == (400, {64})
    assert (len(plain["names"]), set(plain["shapes"]["corners"])) == (400, {0, 64})
    assert 50 < len(largest["names"]) < 400
    assert set(largest["names"]) == {f"Array {n + 1}" for n in np.argsort(-radii)[: len(largest["names"])]}
