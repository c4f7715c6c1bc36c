"""`pvlight.check` without a browser: what it refuses, whom it lets in, and what it leaves on disk."""

import json
import logging
import queue
import re
import shutil
import socket
import stat
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import pytest

import pvlight
from pvlight.errors import InputError
from pvlight.review.review import as_review
from tests.helpers import RELEASED, TINY_ONNX, read_json, save_raster
from tests.review.hamlet import stored, write_hamlet
from tests.review.serving import serving

ROUTES = [
    ("GET", "/api/review"),
    ("GET", "/api/plots/1"),
    ("GET", "/api/plots/1/picture"),
    ("GET", "/api/proposals?x=5&y=5"),
    ("PUT", "/api/changes/1"),
    ("POST", "/api/estimate"),
    ("POST", "/api/quit"),
    ("POST", "/sign-in"),
]


@pytest.fixture(scope="module")
def hamlet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hamlet")
    write_hamlet(folder)
    return folder


@pytest.fixture
def server(hamlet, tmp_path):
    with serving(hamlet / "map", tmp_path, imagery=hamlet / "photo.tif") as server:
        yield server


def tick(server, number):
    bounds = server.ask("GET", f"/api/plots/{number}")["bounds"]
    return {
        "number": number,
        "bounds": bounds,
        "before": {"outlines": []},
        "after": {"outlines": [], "checked": True},
    }


def test_nothing_but_the_pages_files_is_served_without_the_token_the_host_and_the_origin(server, tmp_path):
    change = tick(server, 1)
    for method, path in ROUTES:
        assert server.request(method, path, change, token=None).status == 401
        assert server.request(method, path, change, token=server.token[:-1] + "é").status == 401
        assert server.request(method, path, change, Host=f"rebound.example:{server.port}").status == 400
        for origin in ("null", "https://other.example", "http://127.0.0.1:1"):
            assert server.request(method, path, change, Origin=origin).status == 403
    for path in ("/report/guess", "/review.gpkg", "/..%2Fserver.py"):
        assert server.request("GET", path).status == 404
    assert stored(tmp_path)[0] == [False, False, False]

    page = server.request("GET", "/", token=None)
    assert page.status == 200
    assert server.token.encode() not in page.content
    policy = page.getheader("Content-Security-Policy")
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy


def test_the_browser_gets_a_private_file_with_a_ticket_for_one_use(
    hamlet, tmp_path, monkeypatch, caplog, capfd
):
    opened = queue.Queue()
    monkeypatch.setattr("webbrowser.open", opened.put)
    caplog.set_level(logging.INFO)
    with serving(hamlet / "map", tmp_path, imagery=hamlet / "photo.tif", browser=True) as server:
        assert server.address.startswith("http://127.0.0.1:")
        file = Path(url2pathname(urlsplit(opened.get(timeout=30)).path))
        assert [stat.S_IMODE(one.stat().st_mode) for one in (file, file.parent)] == [0o600, 0o700]
        ticket = re.search(f'127.0.0.1:{server.port}/#(.*)"', file.read_text())[1]
        assert server.request("GET", "/api/review", token=ticket).status == 401
        assert json.loads(server.request("POST", "/sign-in", token=ticket).content)["token"] == server.token
        assert server.request("POST", "/sign-in", token=ticket).status == 401

        for number in (1, 2, 3):
            assert server.ask("POST", "/api/estimate")["report"] is None
            server.ask("PUT", f"/api/changes/{number}", tick(server, number))
        report = server.ask("POST", "/api/estimate")["report"]
        assert b"kWp" in server.request("GET", report, token=None).content
        assert server.request("GET", "/api/review", token=report.split("/")[-1]).status == 401
        written = [one.read_bytes() for one in (file, *tmp_path.rglob("*")) if one.is_file()]
    assert not file.parent.exists()
    logs = (caplog.text + "".join(capfd.readouterr())).encode()
    for secret in (server.token, report):
        assert not any(secret.encode() in content for content in (*written, logs))


def test_a_change_that_arrives_again_does_not_undo_a_later_one(server, tmp_path):
    change = tick(server, 1)
    server.ask("PUT", "/api/changes/a", change)
    server.ask("PUT", "/api/changes/b", change | {"after": {"outlines": [], "checked": False}})
    server.ask("PUT", "/api/changes/a", change)
    assert stored(tmp_path)[0] == [False, False, False]


def test_malformed_changes_and_those_to_another_sample_are_refused_whole(server, tmp_path):
    change, before = tick(server, 1), (tmp_path / "review.gpkg").read_bytes()
    for outlines in ([[]], [[[[0, 0]]]], [[[[0, 0], [5, 0], [1e300, 5]]]], "text", None):
        malformed = change | {"after": {"outlines": outlines, "checked": True}}
        assert server.request("PUT", "/api/changes/a", malformed).status == 400
    assert server.request("PUT", "/api/changes/a", []).status == 400
    assert server.request("GET", "/api/proposals?x=nan&y=1").status == 400
    for number in (2, 4):
        assert server.request("PUT", "/api/changes/a", change | {"number": number}).status == 410
    assert (tmp_path / "review.gpkg").read_bytes() == before


def test_moved_imagery_is_refused_before_anything_is_written_and_found_with_the_flag(tmp_path, refused):
    project, out = tmp_path / "a" / "project", tmp_path / "out"
    project.mkdir(parents=True)
    photo = Path(shutil.copy(RELEASED / "scene.tif", project / "flight 2031.tif"))
    pvlight.vectorize(photo, TINY_ONNX, out=project / "map", tta="none")
    project = project.rename(tmp_path / "a" / "moved")
    with serving(project / "map", project / "out") as server:
        picture = server.request("GET", "/api/plots/1/picture").content

    photo = (project / photo.name).rename(tmp_path / "elsewhere.tif")
    assert re.search("flight 2031.tif.*--imagery", refused("check", project / "map", out, "--no-browser"))
    assert not out.exists()
    with serving(project / "map", out, imagery=photo) as server:
        assert server.request("GET", "/api/plots/1/picture").content == picture


def test_a_taken_port_is_refused_if_it_was_asked_for_and_else_passed_over(hamlet, tmp_path):
    arguments, options = (hamlet / "map", tmp_path / "out"), {"imagery": hamlet / "photo.tif"}
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="another --port"):
        pvlight.check(*arguments, port=taken.getsockname()[1], **options)
    assert not (tmp_path / "out").exists()
    with serving(*arguments, port=None, **options) as one, serving(*arguments, port=None, **options) as other:
        assert one.port != other.port


def test_the_review_of_another_map_is_refused_and_kept(hamlet, town, tmp_path):
    before = pvlight.draw_sample(town, plots=3).write(tmp_path).read_bytes()
    with pytest.raises(InputError, match="another map"):
        pvlight.check(hamlet / "map", tmp_path, imagery=hamlet / "photo.tif", port=0, browser=False)
    assert (tmp_path / "review.gpkg").read_bytes() == before


@pytest.mark.filterwarnings("ignore:Files that were edited")
def test_a_sample_that_is_enlarged_meanwhile_keeps_its_ticks_and_goes_on(hamlet, tmp_path):
    pvlight.draw_sample(hamlet / "map", plots=1).write(tmp_path)
    with serving(hamlet / "map", tmp_path, imagery=hamlet / "photo.tif") as server:
        server.ask("PUT", "/api/changes/a", tick(server, 1))
        pvlight.draw_sample(hamlet / "map", plots=2, extend=tmp_path).write(tmp_path)
        server.ask("PUT", "/api/changes/b", tick(server, 2))
        plots = server.ask("GET", "/api/review")["plots"]
    assert [(one["kind"], one["checked"]) for one in plots] == [
        ("plot", True),
        ("square", True),
        ("plot", False),
    ]
    assert as_review(tmp_path).plots["checked"].tolist() == [True, True, False]


def test_a_map_and_a_review_of_an_earlier_release_are_opened_and_keep_their_estimate(tmp_path):
    released = RELEASED.with_name("review-1")
    shutil.copy(released / "review.gpkg", tmp_path)
    grid = pvlight.read_map(released / "map").grid
    photo = save_raster(tmp_path / "a.tif", np.full((3, *grid.shape), 90, np.uint8), grid.transform, grid.crs)
    with serving(released / "map", tmp_path, imagery=photo) as server:
        plots = server.ask("GET", "/api/review")["plots"]
        server.ask("PUT", "/api/changes/a", tick(server, 1))
    assert {one["kind"] for one in plots} == {"plot"}
    expected = read_json(released / "estimate" / "summary.json")["kwp_interval"]
    assert pvlight.estimate(released / "map", tmp_path).summary["kwp_interval"] == expected
