"""The checking page in Chromium. What a gesture did is read from review.gpkg."""

import json
import shutil
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import shapely
from playwright.sync_api import expect
from shapely import affinity

import pvlight
from pvlight.review.review import as_review
from tests.helpers import iou
from tests.review.hamlet import FALSE, FAR, MISSED, RIGHT, TRUTH, at, is_same, stored, write_hamlet
from tests.review.serving import Server, serving
from tests.review.tab import GLANCE_S, Tab, start_server
from tests.review.town import KWP_PER_M2, WEST, area

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def hamlet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hamlet")
    pv_map = write_hamlet(folder)
    pvlight.draw_sample(pv_map).write(folder / "drawn")
    return folder


class Check:
    """A check of the hamlet. Positions are those in its first cell, whichever cell the first plot is."""

    def __init__(self, hamlet, out, context):
        self.hamlet, self.out, self.context = hamlet, out, context
        self.plots = as_review(shutil.copytree(hamlet / "drawn", out)).plots
        self.offset = self.plots.geometry.iloc[0].bounds[0] - WEST

    def serving(self, **options):
        return serving(self.hamlet / "map", self.out, **{"imagery": self.hamlet / "photo.tif"} | options)

    def open(self, server):
        return Tab(self.context.new_page(), self.plots).open(server.address)

    def at(self, east, south):
        """A point of the first plot, from its top left corner."""
        return at(east + self.offset, south)

    @property
    def ticks(self):
        return stored(self.out)[0]

    @property
    def first(self):
        """The stored arrays of the first plot, moved to the hamlet's first cell."""
        return affinity.translate(stored(self.out)[1] & self.plots.geometry.iloc[0], -self.offset)


@pytest.fixture
def check(hamlet, tmp_path, browser):
    with browser.new_context(viewport={"width": 900, "height": 700}) as context:
        errors = []
        context.on("weberror", lambda one: errors.append(one.error))
        context.on("console", lambda one: errors.append(one.text) if one.type == "error" else None)
        yield Check(hamlet, tmp_path / "out", context)
    assert not [error for error in errors if "Failed to load resource" not in str(error)]


@pytest.fixture
def tab(check):
    with check.serving() as server:
        yield check.open(server)


def test_a_whole_check_gives_the_true_capacity_and_shows_the_report(check):
    with check.serving() as server:
        requests = []
        check.context.on("request", lambda one: requests.append(one.url))
        tab = check.open(server)
        expect(tab.page.locator("#left")).to_have_text("0 of 3 checked, about 1 min left")
        for offset in (check.offset, 20 - check.offset):
            tab.click(at(14 + offset, 3), at(10 + offset, 13))
            tab.press("Enter")
        expect(tab.page.get_by_role("heading", level=1)).to_have_text("Square 1 of 1")
        assert "kWp" not in tab.page.inner_text("body")
        assert not (check.out / "estimate").exists()
        tab.click(FAR.centroid.coords[0])
        tab.press(" ")

        expect(tab.page.frame_locator("#report").locator(".headline")).to_contain_text("kWp")
        first = pvlight.read_map(check.out / "estimate").summary
        assert first["kwp_expected"] == pytest.approx(TRUTH.area * KWP_PER_M2, rel=0.05)
        assert not first["warnings"]

        tab.push("Back to the plots")
        tab.push("No PV here")
        expect(tab.page.locator("#report")).to_be_visible()
        tab.page.get_by_role("button", name="Quit").click()
        second = server.returned.result(timeout=60).summary
    assert second["kwp_expected"] == pytest.approx((TRUTH - FAR).area * KWP_PER_M2, rel=0.05)
    assert second == pvlight.read_map(check.out / "estimate").summary
    assert all(url.startswith((f"http://127.0.0.1:{server.port}/", "data:")) for url in requests)


def test_clicks_remove_and_propose_and_undo_takes_each_back(check, tab):
    tab.page.mouse.dblclick(*tab.on_screen([check.at(14, 3)])[0])
    tab.settle()
    assert is_same(check.first, RIGHT)
    tab.click(check.at(10, 13))
    proposed = check.first - RIGHT
    assert iou(proposed, MISSED) > 0.9
    assert is_same(tab.outlined, affinity.translate(check.first, check.offset), within_m2=0.01)
    tab.press("s")
    assert (check.first - RIGHT).area < 0.95 * proposed.area
    tab.press("g")
    assert is_same(check.first, RIGHT, proposed, within_m2=0.01)

    tab.click(check.at(10, 22))
    expect(tab.page.locator("#hint")).to_contain_text("does not count")
    tab.press("u", "Control+z", "Backspace")
    assert is_same(check.first, RIGHT)
    tab.push("Undo")
    assert is_same(check.first, RIGHT, FALSE)
    expect(tab.page.get_by_role("button", name="Undo")).to_be_disabled()


def test_corners_and_sides_are_dragged_and_shapes_drawn_and_cut(check, tab):
    tab.drag(check.at(8, 4), check.at(10, 5))
    tab.drag(check.at(16, 5), check.at(16, 9))
    wider, kite = area(2, 2, 10, 6), shapely.Polygon([at(12, 2), at(16, 2), at(16, 9), at(12, 5)])
    assert is_same(check.first, wider, kite)

    tab.press("x")
    tab.click(check.at(5, 1), check.at(5, 7), check.at(6, 3))
    tab.press("n", "u")
    assert is_same(check.first, wider - area(5, 1, 6, 7), kite)
    tab.press("u")
    assert is_same(check.first, wider, kite)

    tab.press("n", "b", "r")
    tab.click(check.at(15, 10), check.at(23, 10), check.at(18, 14))
    assert is_same(check.first, area(15, 10, 20, 14))
    assert stored(check.out)[1].area == pytest.approx(20 + RIGHT.area + FALSE.area, abs=1)

    tab.push("Draw a polygon")
    tab.click(check.at(2, 2), check.at(8, 2), check.at(9, 9))
    tab.press("u")
    tab.click(check.at(2, 8), check.at(2, 2))
    tab.press("p")
    tab.click(check.at(2, 12), check.at(8, 12), check.at(2, 18))
    tab.press("Enter", "r")
    tab.click(check.at(10, 2), check.at(15, 2))
    tab.press("Enter", "Escape")
    triangles = [shapely.Polygon([at(2, top), at(8, top), at(2, top + 6)]) for top in (2, 12)]
    assert is_same(check.first, area(15, 10, 20, 14), *triangles)
    assert tab.number == 1


def test_going_on_and_back_by_keys_and_by_buttons(check, tab):
    tab.push("Accept")
    tab.glance()
    tab.page.keyboard.down("Enter")
    tab.settle()
    tab.page.wait_for_timeout(1000 * GLANCE_S)
    tab.page.keyboard.down("Enter")  # The key is held down.
    tab.page.keyboard.up("Enter")
    tab.settle()
    assert (tab.number, check.ticks) == (3, [True, True, False])
    tab.press("b", "ArrowLeft")
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("Plot 1 of 2, checked")
    tab.press("f")
    assert tab.number == 3
    tab.press("u")
    assert (tab.number, check.ticks) == (2, [True, False, False])

    tab.page.get_by_role("button", name="Guide").focus()
    tab.press("Enter")
    expect(tab.page.get_by_role("dialog")).to_contain_text("How exact is exact enough")
    assert tab.page.evaluate("[...document.images].map(one => one.naturalWidth > 0)") == [True] * 6
    tab.press("n", "Escape")
    assert check.ticks == [True, False, False]


def twice(tab, method, kinds, **event):
    """Press and release twice, stamped 80 ms apart, however late a busy machine delivers that."""
    browser = tab.page.context.new_cdp_session(tab.page)
    tab.glance()
    start = time.time()
    for delay in (0, 0.08):
        for kind in kinds:
            browser.send(f"Input.{method}", {"type": kind, "timestamp": start + delay, **event})
        tab.count()


def test_a_double_click_accepts_one_plot(check, tab):
    def double_click(button):
        box = tab.page.get_by_role("button", name=button).bounding_box()
        click = {"x": box["x"] + 9, "y": box["y"] + 9, "button": "left", "clickCount": 1}
        twice(tab, "dispatchMouseEvent", ["mousePressed", "mouseReleased"], **click)

    double_click("No PV here")
    assert (tab.number, check.ticks) == (2, [True, False, False])
    assert not tab.outlined.is_empty
    double_click("Accept")
    assert (tab.number, check.ticks) == (3, [True, True, False])


def test_a_key_that_bounces_accepts_no_unseen_plot_but_leafs_through_checked_ones(check, tab):
    bounce_enter = partial(twice, tab, "dispatchKeyEvent", ["keyDown", "keyUp"], key="Enter", text="\r")
    tab.press("?")
    bounce_enter()
    expect(tab.page.get_by_role("dialog")).to_be_hidden()
    assert check.ticks == [False, False, False]
    bounce_enter()
    assert (tab.number, check.ticks) == (2, [True, False, False])
    expect(tab.page.locator("#hint")).to_contain_text("not accepted yet")
    tab.press("Enter", "b", "b")
    bounce_enter()
    assert (tab.number, check.ticks) == (3, [True, True, False])


def test_a_small_laptop_shows_every_button_and_the_whole_guide(tab):
    tab.page.set_viewport_size({"width": 1280, "height": 620})
    tab.press("?")
    for part in ("nav", "dialog"):
        assert tab.page.locator(part).evaluate("part => part.scrollHeight - part.clientHeight") == 0


def test_zooming_panning_and_hiding_change_the_view_and_nothing_else(check, tab):
    def colour_at(point):
        x, y = tab.on_screen([point])[0]
        top = tab.page.locator("canvas").bounding_box()["y"]
        read = (
            "([x, y]) => [...document.querySelector('canvas').getContext('2d').getImageData(x, y, 1, 1).data]"
        )
        return tab.page.evaluate(read, [x, y - top])[:3]

    scale, module = tab.pixels_per_metre, check.at(4.5, 4)
    place = tab.on_screen([module])[0]
    tab.page.mouse.move(*place)
    tab.press("+")
    assert tab.pixels_per_metre == pytest.approx(2 * scale)
    tab.page.mouse.wheel(0, -200)
    tab.page.wait_for_function("document.getElementById('scale-label').textContent === '2 m'")
    assert tab.on_screen([module])[0] == pytest.approx(place, abs=3)
    assert colour_at(module) == pytest.approx([50, 70, 120], abs=15)
    assert colour_at(check.at(4.5, 6.3)) == pytest.approx([170, 110, 90], abs=15)

    tab.push("Whole plot")
    tab.drag(check.at(10, 8), check.at(12, 9))
    assert tab.on_screen([module])[0] == pytest.approx(np.add(place, (2 * scale, scale)), abs=1)
    tab.press("-")
    assert tab.pixels_per_metre == pytest.approx(scale / 2)

    tab.press("l", "h")
    expect(tab.page.get_by_role("button", name="Lighten shadows", pressed=True)).to_be_visible()
    expect(tab.page.locator("#outlines")).to_be_hidden()
    tab.click(module)
    expect(tab.page.locator("#outlines")).to_be_visible()
    assert is_same(check.first, RIGHT, FALSE)


def test_the_next_plot_is_loaded_ahead(check, tab):
    with tab.page.expect_response("**/plots/3/picture"):
        tab.page.reload()
    tab.settle()
    tab.page.wait_for_load_state("networkidle")
    tab.page.route("**/api/**", lambda route: None)  # From here on, nothing is answered.
    tab.waits = False
    tab.press("Escape", "Enter")
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("Plot 2 of 2")


def test_a_reload_and_a_later_day_go_on_where_the_person_was(check, browser):
    with check.serving() as server:
        tab = check.open(server)
        assert server.token not in tab.page.url
        tab.page.route("**/changes/*", lambda route: None)  # The reload comes before this is saved.
        tab.waits = False
        tab.click(check.at(14, 3))
        tab.press("Enter")
        expect(tab.page.locator("#left")).to_contain_text("1 of 3")
        assert check.ticks == [False, False, False]
        tab.page.close()
        tab = Tab(check.context.new_page(), check.plots).open(server.address.partition("#")[0])
        tab.page.reload()
        tab.settle()
        assert (tab.number, check.ticks) == (2, [True, False, False])
    assert server.returned.result() is None

    with check.serving() as server, browser.new_context() as another_browser:
        tab = Tab(another_browser.new_page(), check.plots).open(server.address)
        assert tab.number == 2
        tab.press("b")
        assert is_same(tab.outlined, affinity.translate(RIGHT, check.offset))


def test_a_tab_keeps_its_changes_while_the_server_is_killed_and_saves_them_after_a_restart(check):
    process, address = start_server(check.hamlet / "map", check.out, "--imagery", check.hamlet / "photo.tif")
    try:
        tab = check.open(Server(address))
        tab.click(check.at(14, 3))
    finally:
        process.kill()
        process.communicate()
    assert is_same(check.first, RIGHT)
    tab.waits = False
    tab.press("x")
    tab.click(check.at(6, 1), check.at(6, 7), check.at(9, 3))
    tab.press("Enter")
    expect(tab.page.get_by_role("alert")).to_contain_text("keeps your 2 unsaved change(s)")

    with check.serving(port=None) as server:
        assert server.port == Server(address).port
        assert server.request("GET", "/api/review", token=Server(address).token).status == 401
        assert check.open(server).number == 2
        expect(tab.page.get_by_role("alert")).to_be_hidden()
        assert is_same(check.first, area(2, 2, 6, 6))
        tab.waits = True
        tab.press("Enter")
        assert check.ticks == [True, True, False]


@pytest.mark.parametrize("servers", [1, 2])
def test_two_tabs_keep_each_others_changes(check, servers):
    with check.serving() as first, check.serving() as second:
        one, other = check.open(first), check.open(first if servers == 1 else second)
        one.click(check.at(14, 3))
        other.press("r")
        other.click(check.at(2, 10), check.at(8, 10), check.at(5, 14))
        one.drag(check.at(8, 4), check.at(10, 4))
        one.press("Enter", "Enter")
        other.press("Enter")
        assert is_same(check.first, area(2, 2, 10, 6), area(2, 10, 8, 14))
        assert check.ticks == [True, True, False]
        other.page.evaluate("dispatchEvent(new Event('focus'))")
        expect(other.page.locator("#left")).to_contain_text("2 of 3")


def test_imagery_that_moves_during_the_check_is_named_and_no_plot_is_accepted_unseen(check, tmp_path):
    photo = shutil.copy(check.hamlet / "photo.tif", tmp_path / "<b>photo.tif")
    with check.serving(imagery=photo) as server:
        photo.rename(tmp_path / "moved.tif")
        page = check.context.new_page()
        page.goto(server.address)
        expect(page.get_by_role("alert")).to_contain_text("<b>photo.tif")
        page.keyboard.press("Escape")
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Accept")).to_be_disabled()
    assert check.ticks == [False, False, False]
    with check.serving(imagery=tmp_path / "moved.tif") as server:
        check.open(server).press("Enter")
    assert check.ticks == [True, False, False]


def test_markup_in_names_stays_text(check, tmp_path):
    name = "<img src=x onerror=alert(1)> & 'Süd'"
    check.out = check.out.rename(tmp_path / name)
    zones = check.plots.assign(name=name)[["name", "geometry"]]
    pv_map = pvlight.measure(check.hamlet / "map", zones=zones, zone_field="name", title=name)
    with serving(pv_map, check.out, imagery=check.hamlet / "photo.tif") as server:
        tab = check.open(server)
        expect(tab.page.locator("#name")).to_have_text(name)
        tab.press("Enter", "Enter", "Enter")
        expect(tab.page.locator("#outcome")).to_contain_text(name)
        expect(tab.page.frame_locator("#report").locator("h1")).to_have_text(name)
        assert not any(frame.locator("img[src=x]").count() for frame in tab.page.frames)
        assert tab.page.frames[1].evaluate("origin") == "null"


def test_a_page_of_another_origin_can_neither_read_nor_write_even_with_the_token(check, tmp_path, browser):
    site = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
    requests = """async ([address, token, change]) => {
        const headers = {Authorization: `Bearer ${token}`, "Content-Type": "application/json"};
        const attempts = await Promise.allSettled([
            fetch(`${address}api/plots/1`, {headers}),
            fetch(`${address}api/changes/1`, {method: "PUT", headers, body: change}),
            fetch(`${address}api/quit`, {method: "POST", mode: "no-cors"}),
            Object.assign(new Image(), {src: `${address}api/plots/1/picture`}).decode(),
        ]);
        return attempts.map(one => one.status);
    }"""
    with site, check.serving() as server, browser.new_context() as context:
        Tab(context.new_page(), check.plots).open(server.address)
        tick = {"before": {"outlines": []}, "after": {"outlines": [], "checked": True}}
        change = {"number": 1, "bounds": server.ask("GET", "/api/plots/1")["bounds"], **tick}
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
        arguments = [*server.address.split("#"), json.dumps(change)]
        assert page.evaluate(requests, arguments) == ["rejected"] * 4
        assert not context.cookies()
        assert check.ticks == [False, False, False]
        server.ask("PUT", "/api/changes/1", change)
        assert check.ticks == [True, False, False]
