"""The warnings, the worst groups and the page of ``calibrate`` and ``evaluate``."""

import json
import logging
import os
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import pvlight
from pvlight import InputError, PvlightWarning
from tests.helpers import (
    TINY_CHECKPOINT,
    box_mask,
    fake_model,
    photo_of,
    save_picture,
    save_raster,
    save_tiles,
)

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
ODD_NAME = '<b>&"x"'


def regrouped(roofs, folder, names):
    """A manifest whose val split is the train tiles of ``roofs``, dealt into these groups."""
    shutil.copytree(roofs / "train", folder)
    rows = [
        {"image": f"images/{path.name}", "mask": f"masks/{path.name}", "split": "val"}
        | {"spatial_group": names[number % len(names)]}
        for number, path in enumerate(sorted((folder / "images").iterdir()))
    ]
    (folder / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def test_the_page_is_whole_and_silent_in_a_browser_and_names_stay_text(roofs, tmp_path):
    chromium = os.environ.get("PVLIGHT_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("chromium is not on PATH, and PVLIGHT_CHROMIUM is not set")
    data = regrouped(roofs, tmp_path / "data", [*[ODD_NAME] * 9, *["W" * 200] * 9, *"abcdefghi"])
    pvlight.calibrate(data, TINY_CHECKPOINT, tta="none").write(tmp_path)
    url, noise = (tmp_path / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]).new_page()
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", noise.append)
        page.on("request", lambda one: one.url == url or one.url.startswith("data:") or noise.append(one.url))
        for width, media in ((1280, "screen"), (760, "screen"), (360, "screen"), (700, "print")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(media=media)
            page.goto(url)
            clipped = """[...document.body.querySelectorAll("*")].filter(one =>
                one.getBoundingClientRect().right > innerWidth || one.scrollWidth > one.clientWidth + 1
                    && one.clientWidth || one.naturalWidth === 0).map(one => one.tagName)"""
            assert page.evaluate(clipped) == [], width
        assert ODD_NAME in page.locator("h3").all_text_contents()
        assert page.locator("b").count() == 0
        assert page.locator("img").count() >= 3 + 5
        assert "bootstrap intervals over 11 groups" in page.locator("ul").first.inner_text()
    assert noise == []


def test_a_notebook_shows_the_whole_page_in_one_frame(roofs, tmp_path):
    data = regrouped(roofs, tmp_path / "data", [ODD_NAME])
    audit, parser, tags = pvlight.evaluate(data, fake_model(), split="val", tta="none"), HTMLParser(), []
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(audit._repr_html_())
    audit.write(tmp_path)
    ((name, attributes),) = tags
    assert name == "iframe"
    # Matplotlib gives the parts of each chart new random names, so the pictures are left out.
    shown, written = (
        re.sub(r"base64,[\w+/=]+", "", page)
        for page in (attributes["srcdoc"], (tmp_path / "report.html").read_text(encoding="utf-8"))
    )
    assert shown == written


def test_isotonic_is_stored_and_vectorize_applies_it_with_its_own_threshold(roofs, tmp_path):
    audit = pvlight.calibrate(roofs, TINY_CHECKPOINT, method="isotonic", tta="none")
    audit.model.save(tmp_path / "calibrated.ckpt")
    report = audit.summary
    assert report["methods"]["isotonic"]["ece"] < 1e-5
    assert report["methods"]["isotonic"]["nll"] < report["methods"]["platt"]["nll"]
    summary = pvlight.vectorize(
        roofs / "val/images/val00-11.png", tmp_path / "calibrated.ckpt", gsd=0.2
    ).summary
    assert (summary["method"], summary["threshold"]) == ("isotonic", report["threshold"]["value"])


def test_auto_belongs_to_jobs_that_fit(tmp_path, caplog):
    data = save_tiles(tmp_path / "data")
    with caplog.at_level(logging.INFO, "pvlight"):
        model = pvlight.calibrate(data, fake_model(), method="auto", tta="none").model
    assert "auto keeps temperature: Platt's fit" in caplog.text
    assert model.record.method == "temperature"
    with pytest.raises(InputError, match="calibrate or train"):
        pvlight.evaluate(data, model, method="auto")


def test_groups_of_the_training_and_of_the_calibration_are_known_again(roofs, tmp_path):
    data = regrouped(roofs, tmp_path / "data", ["train01", "val00", "new"])
    warnings = " ".join(pvlight.evaluate(data, TINY_CHECKPOINT, split="val", tta="none").summary["warnings"])
    assert "1 of these 3 groups (train01) were also used for training" in warnings
    assert "(val00) were also used for the calibration" in warnings


def test_a_group_shared_with_the_datas_own_train_split_warns(tmp_path):
    data = save_tiles(tmp_path / "data", ["train", "test"])
    assert "also used" not in " ".join(pvlight.evaluate(data, fake_model()).summary["warnings"])
    with pytest.warns(PvlightWarning, match=r"\(a\) were also used for training"):
        pvlight.evaluate(data, fake_model(), group_pattern="-(a)")


@pytest.mark.parametrize(
    ("size", "count", "gsd", "expected"),
    [
        ((64, 64), 30, 0.11, []),
        ((64, 64), 2, 0.1, ["only 768 PV pixels", "bin of only 768 pixels"]),
        ((128, 128), 30, 0.1, ["PV share here is 2.34%, but it was 10.00%"]),
        ((64, 64), 30, 0.05, ["GSD here is 0.05 m, but the model works at 0.1 m"]),
    ],
)
def test_warnings_come_only_with_their_cause(tmp_path, recwarn, size, count, gsd, expected):
    data = save_tiles(tmp_path, ["test"], count, size)
    audit = pvlight.evaluate(data, fake_model(temperature=1.0), gsd=gsd, tta="none", group_pattern="^test")
    assert [str(one.message) for one in recwarn if one.category is PvlightWarning] == audit.summary[
        "warnings"
    ]
    warnings = [one for one in audit.summary["warnings"] if gsd == 0.1 or "MCE" not in one]
    assert len(warnings) == len(expected)
    for warning, words in zip(warnings, expected, strict=True):
        assert words in warning


def test_the_worst_groups_are_found_among_many_with_their_exact_errors(tmp_path, monkeypatch):
    monkeypatch.setattr("pvlight.audit.statistics.RESAMPLES", 10)  # No interval is looked at.
    data = save_tiles(tmp_path / "data", ["test"], count=1)
    for number in range(80):
        shown, wrong = box_mask((64, 64), (8, 24), (4, 28)), number * 37 % 80
        label = shown.copy()
        label.ravel()[:wrong] = 1
        save_picture(data / f"test/images/g{wrong}-a.png", photo_of(shown).transpose(1, 2, 0))
        save_picture(data / f"test/masks/g{wrong}-a.png", label * np.uint8(255))
    save_raster(data / "test/images/void-a.tif", photo_of(shown), valid=np.zeros((64, 64), bool))
    save_picture(data / "test/masks/void-a.png", shown * np.uint8(255))
    report = pvlight.evaluate(data, fake_model(), tta="none", group_pattern="^[^-]+").summary
    assert report["groups"] == 81
    found = [
        (one["name"], one["missed_pixels"], one["false_pixels"], one["shown"])
        for one in report["worst_groups"]
    ]
    assert found == [(f"g{n}", n, 0, [f"g{n}-a.png"]) for n in range(79, 74, -1)]
