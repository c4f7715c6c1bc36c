"""Running `pvlight.check` beside a test, and talking to it without a browser."""

import builtins
import json
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import pvlight


@dataclass
class Server:
    """A server at the ``address`` that it printed. ``returned`` is the future of what `check` returns."""

    address: str
    returned: Any = None

    @property
    def port(self):
        return urlsplit(self.address).port

    @property
    def token(self):
        return urlsplit(self.address).fragment

    def request(self, method, path, body=None, token=True, **headers):
        """Return the response, with its body as ``content``. The token is the right one, another, or none."""
        if token:
            headers["Authorization"] = f"Bearer {self.token if token is True else token}"
        connection = HTTPConnection("127.0.0.1", self.port)
        text = None if body is None else json.dumps(body)
        connection.request(method, path, text, {"Content-Type": "application/json", **headers})
        response = connection.getresponse()
        response.content = response.read()
        connection.close()
        return response

    def ask(self, method, path, body=None):
        response = self.request(method, path, body)
        assert response.status == 200, response.content
        return json.loads(response.content)

    def quit(self):
        if not self.returned.done():
            with suppress(ConnectionError):  # The page may just have ended it.
                self.request("POST", "/api/quit")
        return self.returned.result(timeout=60)


@contextmanager
def serving(pv_map, out, **options):
    """Yield the `Server` of a check that runs in a thread."""
    printed = queue.Queue()
    with ThreadPoolExecutor(1) as pool:
        with patch.object(builtins, "print", lambda text, **_: printed.put(text)):
            returned = pool.submit(pvlight.check, pv_map, out, **{"browser": False, "port": 0} | options)
            returned.add_done_callback(lambda _: printed.put(None))
            server = Server((printed.get() or returned.result()).split()[-1], returned)
            printed.get()
        try:
            yield server
        finally:
            server.quit()
