"""No file that any command writes holds a folder of this machine, a URL's secret or a training site."""

import base64
import gzip
import re
import shutil
import subprocess
import sys
import zipfile
from io import BytesIO
from pathlib import Path

import geopandas
import pytest

import pvlight
from pvlight.cli import flags, main
from pvlight.review.review import as_review
from tests.exporting.tracing import quickly_traced
from tests.helpers import RELEASED, TINY_CHECKPOINT
from tests.inventory.weather_files import save_epw
from tests.training.settings import QUICK

SECRET = "confidential"
"""It is in the name of every folder, and in every password and token."""
VILLAGE = RELEASED.with_name("release-2") / "village"
# Two numbers that could be the site's latitude and longitude, or its easting and northing.
POSITION = re.compile(rb"48\.7\d+[\s,\"]+[19]1?\.\d|\b(?:500|680)\d{3}(?:\.\d+)?[\s,]+5(?:399|400)\d{3}")
MODELS = {".ckpt", ".onnx"}


def contents(data):
    """Yield a file's bytes, and those of all that is packed in it."""
    yield data
    if data.startswith(b"PK"):
        with zipfile.ZipFile(BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from contents(archive.read(name))
    for packed in re.findall(rb"H4sI[\w+/]{20,}={0,2}", data):  # This is gzip in base 64.
        yield gzip.decompress(base64.b64decode(packed))


@pytest.fixture
def inputs(tmp_path):
    folder = tmp_path / f"{SECRET} inputs"
    folder.mkdir()
    dsm, houses = folder / "dsm.tif", folder / "houses.gpkg"
    labels = pvlight.synthetic_roofs(folder / "ortho.tif", (330, 440), dsm=dsm, buildings=houses)
    labels.to_file(folder / "labels.gpkg")
    # An array that is there twice gives a warning, which names its file.
    labels.iloc[[0, *range(len(labels))]].to_file(folder / "twice.gpkg")
    geopandas.GeoDataFrame({"kwp": labels.area / 5}, geometry=labels.centroid).to_file(folder / "plants.gpkg")
    around = geopandas.GeoSeries([labels.union_all().buffer(30).envelope], crs=labels.crs)
    around.to_frame("geometry").assign(name="all").to_file(folder / "zones.geojson")
    (folder / "damaged.tif").write_text("This is no image.")
    save_epw(folder / "year.epw")
    shutil.copy(TINY_CHECKPOINT, folder)
    return folder


@pytest.fixture
def url(inputs):
    script = Path(__file__).parent / "geo" / "range_server.py"
    with subprocess.Popen([sys.executable, script], cwd=inputs, stdout=subprocess.PIPE, text=True) as server:
        port = server.stdout.readline().strip()
        yield lambda name: f"http://me:{SECRET}@127.0.0.1:{port}/{name}?token={SECRET}"
        server.kill()


def test_no_command_writes_or_shows_anything_private(inputs, url, tmp_path, monkeypatch, capsys):
    out, ran = tmp_path / f"{SECRET} results", set()
    monkeypatch.chdir(inputs)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pvlight.geo.sheets.PAUSES_S", [0])

    def run(*words):
        ran.add(words[0])
        main([str(word) for word in words])

    short = ["trainer.max_steps=1", "tta=none", "precision=32"]
    run("tile", inputs / "ortho.tif", out / "data", "--labels", inputs / "labels.gpkg", "--tile-size", 64)
    run("train", out / "data", out / "run", "--init", inputs / "best.ckpt", *short)
    run("train", out / "data", out / "sweep", *QUICK, *short, "--multirun")
    run("calibrate", out / "data", inputs / "best.ckpt", out / "calibration", "--tta", "none")
    run("evaluate", out / "data", out / "run/best.ckpt", out / "audit", "--split", "val", "--tta", "none")
    few_layers = out / "sweep/0/best.ckpt"  # Converting to ONNX takes time for each layer.
    with monkeypatch.context() as patch:  # The real exporter is slow, and adapt runs it below.
        patch.setattr("pvlight.exporting.convert.traced", quickly_traced)
        run("export", few_layers, out / "onnx")

    layers = ["--buildings", inputs / "houses.gpkg", "--building-field", "name", "--dsm", url("dsm.tif")]
    layers += ["--zones", url("zones.geojson"), "--zone-field", "name", "--weather", inputs / "year.epw"]
    layers += ["--register", inputs / "plants.gpkg", "--register-field", "kwp"]
    layers += ["--format", "geojson,gpkg,csv,dxf"]
    run("measure", inputs / "twice.gpkg", out / "measured", *layers)
    model = ["--checkpoint", inputs / "best.ckpt", "--tta", "none", "--aoi", url("zones.geojson")]
    further = [*layers, "--previous", out / "measured", "--probabilities"]
    run("vectorize", url("ortho.tif"), out / "map", *model, *further)
    with pytest.raises(SystemExit, match="3"):  # Its finished blocks stay in the folder.
        run("vectorize", url("ortho.tif"), url("damaged.tif"), inputs / "damaged.tif", out / "part", *model)
    pvlight.read_map(VILLAGE / "map").write(out / "released")

    run("sample", out / "map", out / "review")
    review = as_review(out / "review")
    review.plots["checked"], review.arrays = True, geopandas.read_file(inputs / "labels.gpkg")
    review.write(out / "review")
    run("estimate", out / "map", out / "review", out / "estimate")
    monkeypatch.setattr("werkzeug.serving.BaseWSGIServer.serve_forever", lambda *_, **__: None)
    run("check", out / "map", out / "review", "--imagery", url("ortho.tif"), "--no-browser")
    monkeypatch.setattr("pvlight.training.adaptation.STEPS", 1)
    start = ["--imagery", url("ortho.tif"), "--checkpoint", few_layers]
    run("adapt", out / "map", out / "review", out / "adapted", *start)

    assert ran == flags._COMMANDS.keys() - {"demo"}  # The demo only calls train, calibrate and vectorize.
    assert f"={SECRET}" not in (shown := "".join(capsys.readouterr()))
    assert f":{SECRET}" not in shown
    private = [SECRET, str(tmp_path.parent), sys.prefix, str(Path(pvlight.__file__).parent), "/tmp/"]
    files = [path for path in out.rglob("*") if path.is_file()]
    assert {"report.html", "survey.zip", "model.onnx", "register.csv"} <= {path.name for path in files}
    leaks = []
    for path in files:
        for data in contents(path.read_bytes()):
            leaks += [(path.relative_to(out), text) for text in private if text.encode() in data]
            if path.suffix in MODELS:
                leaks += [(path.relative_to(out), text) for text in POSITION.findall(data)]
    assert leaks == []
