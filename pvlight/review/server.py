"""The checking page's Flask application, and what keeps everyone else out of it.

Any user of the machine and any web site can send requests to 127.0.0.1. So only the page's own files, which
hold no data, are served without a secret:

- The token stands in the fragment of the printed address, which a browser sends to nobody. The page sends it
  in a header. A cookie would not do, because a browser gives it to every port of the host.
- A request that names another host or comes from another origin is refused, with or without the token.
- The report has scripts of its own. It runs in a sandbox, and the secret in its address opens nothing else.
"""

import hashlib
import os
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import PurePath
from typing import Any

import numpy as np
import shapely
from flask import Blueprint, Flask, Response, abort, jsonify, request
from flask.typing import ResponseReturnValue
from shapely import Geometry, Polygon
from werkzeug.exceptions import HTTPException

from pvlight.errors import PvlightError
from pvlight.review.corrections import Change, OtherPlotError, enclosed
from pvlight.review.session import Session

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; frame-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_REPORT_POLICY = "sandbox allow-scripts allow-modals; frame-ancestors 'self'"
# Python would ask the Windows registry, which may call a script plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_MAX_REQUEST_BYTES = 2**24
_MAX_POSITION_M = 1e8

Rings = list[list[list[float]]]
"""A polygon as the page has it: its outer ring and its holes, each without the closing point."""


@dataclass
class Keys:
    """The secrets of one run. They live in memory only.

    Attributes:
        token: Opens everything.
        ticket: Can be exchanged for the token, once. The browser is started with it.
        report: Opens the report.
    """

    token: str = field(default_factory=secrets.token_urlsafe, repr=False)
    ticket: str = field(default_factory=secrets.token_urlsafe, repr=False)
    report: str = field(default_factory=secrets.token_urlsafe, repr=False)


def review_id(session: Session) -> str:
    """Return a name for the review that stays the same from run to run, and tells nothing of its path."""
    return hashlib.sha256(os.fsencode(session.corrections.path.resolve())).hexdigest()[:16]


def create_app(session: Session, keys: Keys, stop: Callable[[], None]) -> Flask:
    """Return the application. The page's button Quit calls ``stop``."""
    app = Flask(__name__, static_folder=None)
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=_MAX_REQUEST_BYTES)
    app.register_blueprint(_api(session, keys, stop), url_prefix="/api")
    page_files = {file.name: file for file in files("pvlight.review").joinpath("page").iterdir()}

    @app.before_request
    def refuse_other_origins() -> None:
        if request.origin not in (None, f"http://{request.host}"):
            abort(403, "Only the checking page may ask this.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @app.get("/")
    @app.get("/<name>")
    def page_file(name: str = "index.html") -> Response:
        if name not in page_files:
            abort(404)
        return Response(page_files[name].read_bytes(), mimetype=_TYPES[PurePath(name).suffix])

    @app.post("/sign-in")
    def sign_in() -> ResponseReturnValue:
        if _is_sent(keys.ticket):
            keys.ticket = secrets.token_urlsafe()
        else:
            _require_token(keys)
        return {"token": keys.token, "review": review_id(session)}

    @app.get("/report/<key>")
    def report(key: str) -> Response:
        if not (_is_same(key, keys.report) and session.result):
            abort(404)
        return Response(session.result.report, headers={"Content-Security-Policy": _REPORT_POLICY})

    @app.errorhandler(HTTPException)
    def refusal(error: HTTPException) -> ResponseReturnValue:
        return {"error": error.description}, error.code or 500

    @app.errorhandler(PvlightError)
    @app.errorhandler(OSError)
    def failure(error: Exception) -> ResponseReturnValue:
        # The page tries again after a 503, and gives the change up after a 410.
        return {"error": str(error)}, 410 if isinstance(error, OtherPlotError) else 503

    return app


def _api(session: Session, keys: Keys, stop: Callable[[], None]) -> Blueprint:
    """Return the routes that need the token."""
    api, corrections = Blueprint("api", __name__), session.corrections
    api.before_request(lambda: _require_token(keys))
    saved: set[str] = set()
    saving = threading.Lock()

    @api.get("/review")
    def review() -> ResponseReturnValue:
        plots = corrections.review().plots
        name = corrections.path.absolute().parent.name
        return {"name": name, "plots": plots[["kind", "checked"]].to_dict("records")}

    @api.get("/plots/<int:number>")
    def plot(number: int) -> ResponseReturnValue:
        found = corrections.plot(number)
        return {
            "ground": [_rings(part) for part in shapely.get_parts(found.ground)],
            "bounds": found.ground.bounds,
            "pictureBounds": session.picture_bounds(found.ground.bounds),
            "outlines": [_rings(outline) for outline in found.outlines],
        }

    @api.get("/plots/<int:number>/picture")
    def picture(number: int) -> Response:
        return Response(session.picture(corrections.plot(number).ground.bounds), mimetype="image/jpeg")

    @api.get("/proposals")
    def proposals() -> ResponseReturnValue:
        point = [request.args.get(name, np.nan, float) for name in "xy"]
        if not (np.abs(point) < _MAX_POSITION_M).all():
            abort(400, "The point is not on the map.")
        outlines, best = session.proposals(*point)
        return {"outlines": [_rings(outline) for outline in outlines], "best": best}

    @api.put("/changes/<name>")
    def change(name: str) -> ResponseReturnValue:
        # Two tabs may both send a change that was left over. The later copy must not undo what followed it.
        with saving:
            if name not in saved:
                corrections.apply(_change(request.get_json()))
                saved.add(name)
        return {}

    @api.post("/estimate")
    def estimate() -> ResponseReturnValue:
        report = f"/report/{keys.report}" if session.finish() else None
        return {"report": report, "folder": str(session.result_folder)}

    @api.post("/quit")
    def end() -> Response:
        response = jsonify({})
        response.call_on_close(stop)
        return response

    return api


def _require_token(keys: Keys) -> None:
    if not _is_sent(keys.token):
        abort(401, "Open the address that `pvlight check` printed.")


def _is_sent(secret: str) -> bool:
    return _is_same(request.headers.get("Authorization", ""), f"Bearer {secret}")


def _is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _rings(polygon: Polygon) -> Rings:
    return [shapely.get_coordinates(ring)[:-1].tolist() for ring in shapely.get_rings(polygon)]


def _change(sent: Any) -> Change:
    try:
        before, after = sent["before"], sent["after"]
        checked = bool(after["checked"]) if "checked" in after else None
        bounds = tuple(np.array(sent["bounds"], float).reshape(4))
        return Change(int(sent["number"]), bounds, _outlined(before), _outlined(after), checked)
    except (LookupError, OverflowError, TypeError, ValueError, shapely.errors.GEOSException):
        abort(400, "The change is malformed.")


def _outlined(state: Any) -> Geometry:
    """Return the area of a state's ``outlines``, without that of its ``cuts``."""
    return _area(state["outlines"]) - _area(state.get("cuts", []))


def _area(polygons: list[Rings]) -> Geometry:
    shapes = np.array([Polygon(rings[0], rings[1:]) for rings in polygons], object)
    if not (np.abs(shapely.get_coordinates(shapes)) < _MAX_POSITION_M).all():
        raise ValueError("A corner is not on the map.")
    return shapely.union_all(enclosed(shapes))
