"""Checking a map in the browser: drawing the sample, serving the page, and opening it."""

import socket
import threading
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from werkzeug.serving import WSGIRequestHandler, make_server

from pvlight.errors import InputError, check_range, library_call
from pvlight.files import PathLike
from pvlight.folders import check_out, reading
from pvlight.inventory.map_files import SUMMARY
from pvlight.inventory.pvmap import PVMap
from pvlight.mapping.imagery import open_imagery
from pvlight.review.review import FILE, as_review, draw_sample, sampled_map, verify
from pvlight.review.server import Keys, create_app, review_id
from pvlight.review.session import ESTIMATE, Session

_HOST = "127.0.0.1"
# These lie above the ports of common services, and below those that systems give to outgoing connections.
_USUAL_PORTS = range(20_000, 30_000)


@library_call()
def check(
    pv_map: PVMap | PathLike,
    out: PathLike,
    *,
    imagery: PathLike | Sequence[PathLike] | None = None,
    port: int | None = None,
    browser: bool = True,
) -> PVMap | None:
    """Serve a page on which a person checks a sample of the map, and estimate its true totals from that.

    It prints the page's address, and runs until the page's button Quit or Ctrl+C. Every action is saved at
    once in `review.gpkg`. If `out` already has that file, the check goes on from there. After the last plot,
    the corrected map is written to the subfolder `estimate`.

    Args:
        pv_map: A map that `vectorize` made, or its folder.
        out: The folder of the check.
        imagery: The map's imagery, if it has moved, or if the map was made from a mask.
        port: The port on 127.0.0.1. By default it follows from `out`, so that a page that is still open
            finds the server again after a restart. 0 takes any free one.
        browser: Open the page in the default browser.

    Returns:
        The corrected map, as `estimate` gives it, or None if plots are left to check.

    Examples:
        >>> import pvlight
        >>> checked = pvlight.check("map", "review")  # doctest: +SKIP
    """
    check_range("--port", port, 0, 65535)
    check_out(out)
    path = Path(out, FILE)
    pv_map, _ = sampled_map(pv_map)
    check_out(Path(out, ESTIMATE), [SUMMARY], [one / SUMMARY for one in pv_map.folders])
    session = Session(pv_map, path, open_imagery(pv_map, imagery))
    with _listening(port, review_id(session)) as listener:
        with reading(out):
            is_new = not path.exists()
        if is_new:
            draw_sample(pv_map).write(out)
        verify(as_review(path), pv_map)
        _serve(session, listener, browser)
    return session.finish()


def _listening(port: int | None, review: str) -> socket.socket:
    """Return a socket on ``port``. Without one, take the review's usual port, or else any that is free."""
    if port is None:
        with suppress(OSError):
            return socket.create_server((_HOST, _USUAL_PORTS[int(review, 16) % len(_USUAL_PORTS)]))
    try:
        return socket.create_server((_HOST, int(port or 0)))
    except OSError as error:
        raise InputError(
            f"Cannot serve on port {port}: {error.strerror}. Choose another --port, or leave it out."
        ) from error


def _serve(session: Session, listener: socket.socket, browser: bool) -> None:
    """Serve the page until it says so, or until Ctrl+C."""
    keys, port = Keys(), listener.getsockname()[1]
    app = create_app(session, keys, stop=lambda: server.shutdown())
    server = make_server(_HOST, port, app, threaded=True, request_handler=_Unlogged, fd=listener.fileno())
    address = f"http://{_HOST}:{port}/"
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.callback(server.server_close)
        # This is printed and not logged, because a log may be kept in a file.
        print(f"Check the map at this address, and keep it to yourself:\n  {address}#{keys.token}")
        print("Every action is saved at once. Stop with the page's button Quit, or with Ctrl+C.", flush=True)
        if browser:
            stack.enter_context(_opened(f"{address}#{keys.ticket}"))
        server.serve_forever(poll_interval=0.1)


@contextmanager
def _opened(address: str) -> Iterator[None]:
    """Open an address in the browser, by way of a private file, since all users can read command lines."""
    with TemporaryDirectory(prefix="pvlight-") as folder:
        file = Path(folder, "check.html")
        file.touch(mode=0o600)
        file.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">', "utf-8")
        # Some browsers' commands return only when their window is closed.
        threading.Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()
        yield


class _Unlogged(WSGIRequestHandler):
    def log(self, type: str, message: str, *args: object) -> None:
        """Log no request, because the report's address is a secret."""
