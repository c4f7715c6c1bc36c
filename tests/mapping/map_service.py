"""A real MapProxy on this machine alone, which serves a GeoTIFF as a WMS and as a WMTS."""

import json
import subprocess
import sys
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from urllib.parse import parse_qs

LAYER = "ortho 2024+a=ü#1%20"
"""The WMS's layer. That of the WMTS is "ortho"."""


@contextmanager
def map_service(image, folder):
    """Yields the server's address. `set_faults` with the same folder makes it fail."""
    _write_cache(image, folder)
    set_faults(folder)
    with subprocess.Popen([sys.executable, __file__], cwd=folder, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def set_faults(folder, *, token=None, login=None, fails=(0, 0), status="503 Service Unavailable"):
    """Requests need the `token` or the `login`. Those for pixels fail within the range `fails`."""
    faults = {"token": token, "login": login, "fails": fails, "status": status, "requests": 0}
    (folder / "faults.json").write_text(json.dumps(faults))


def _write_cache(image, folder):
    import numpy as np
    import rasterio
    from PIL import Image

    with rasterio.open(image) as raster:
        rgba = np.concatenate([raster.read([1, 2, 3]), raster.dataset_mask()[None]]).transpose(1, 2, 0)
        own = {"srs": raster.crs.to_string(), "bbox": list(raster.bounds)}
        grid = own | {"origin": "nw", "res": [2 * raster.res[0], raster.res[0]]}
    for level, picture in enumerate([Image.fromarray(rgba).reduce(2), Image.fromarray(rgba)]):
        for x, y in product(range(0, picture.width, 256), range(0, picture.height, 256)):
            path = folder / f"tiles/{level}/{x // 256}/{y // 256}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.crop((x, y, x + 256, y + 256)).save(path, compress_level=1)
    stored = {"type": "file", "directory": "tiles", "directory_layout": "tms"}
    warped = {"sources": ["own"], "disable_storage": True, "meta_size": [1, 1], "format": "image/jpeg"}
    config = {
        "services": {
            "wms": {"srs": ["EPSG:4326", "EPSG:3857", own["srs"]]},
            "wmts": {"restful": True, "kvp": True},
        },
        "layers": [
            {"name": LAYER, "title": "For the WMS", "sources": ["own"]},
            {"name": "ortho", "title": "On its own grid", "sources": ["own"]},
            {"name": "mercator", "title": "In Web Mercator", "sources": ["mercator"]},
            {"name": "degrees", "title": "In degrees", "sources": ["degrees"]},
        ],
        "caches": {
            "own": {"grids": ["own"], "sources": [], "cache": stored, "image": {"transparent": True}},
            "mercator": warped | {"grids": ["mercator"]},
            "degrees": warped | {"grids": ["degrees"]},
        },
        "grids": {
            "own": grid,
            "mercator": {"base": "GLOBAL_WEBMERCATOR", "num_levels": 22},
            "degrees": {"base": "GLOBAL_GEODETIC", "origin": "nw", "num_levels": 23},
        },
        "globals": {"cache": {"base_dir": "."}},
    }
    (folder / "mapproxy.yaml").write_text(json.dumps(config))


def _faulty(service):
    def application(environ, start_response):
        file, query = Path("faults.json"), environ.get("QUERY_STRING", "")
        faults, status = json.loads(file.read_text()), None
        if "capabilities" not in (environ["PATH_INFO"] + query).lower():
            if faults["requests"] in range(*faults["fails"]):
                status = faults["status"]
            file.write_text(json.dumps(faults | {"requests": faults["requests"] + 1}))
        if faults["token"] and parse_qs(query).get("key") != [faults["token"]]:
            status = "403 Forbidden"
        if faults["login"] and environ.get("HTTP_AUTHORIZATION") != faults["login"]:
            status = "401 Unauthorized"
        if not status:
            return service(environ, start_response)
        if status.startswith("204"):
            start_response(status, [])
            return []
        start_response(status, [("Content-Type", "text/xml")])
        return [b"<ServiceExceptionReport><ServiceException>Busy</ServiceException></ServiceExceptionReport>"]

    return application


if __name__ == "__main__":
    from wsgiref.simple_server import WSGIRequestHandler, make_server

    from mapproxy.wsgiapp import make_wsgi_app

    WSGIRequestHandler.log_message = lambda *_: None
    server = make_server("127.0.0.1", 0, _faulty(make_wsgi_app("mapproxy.yaml")))
    print(server.server_port, flush=True)
    server.serve_forever()
