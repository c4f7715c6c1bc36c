"""Serves a folder on this machine alone, with the byte ranges that a COG needs."""

import json
import re
import subprocess
import sys
import zlib
from contextlib import contextmanager
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path


@contextmanager
def range_server(folder):
    """Yields the server's address. GDAL holds the interpreter's lock in some requests, so it is a process."""
    with subprocess.Popen([sys.executable, __file__], cwd=folder, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def set_faults(folder, *, head=True, etag=True, failures=0):
    """The server may refuse HEAD and give no ETag. Its next `failures` requests fail."""
    staged = folder / "faults.new"
    staged.write_text(json.dumps({"head": head, "etag": etag, "failures": failures}))
    staged.replace(folder / "faults.json")


class Ranges(SimpleHTTPRequestHandler):
    def do_GET(self):
        path, faults = Path(self.translate_path(self.path)), json.loads(Path("faults.json").read_text())
        if faults["failures"]:
            set_faults(Path(), **faults | {"failures": faults["failures"] - 1})
            return self.send_error(503)
        if self.command == "HEAD" and not faults["head"]:
            return self.send_error(405)
        if not path.is_file():
            return self.send_error(404)
        part = whole = path.read_bytes()
        wanted = re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if wanted else 200)
        if wanted:
            start = int(wanted[1])
            part = whole[start : int(wanted[2]) + 1]
            self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(whole)}")
        if faults["etag"]:
            self.send_header("ETag", f'"{zlib.crc32(whole)}"')
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(part)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    set_faults(Path())
    server = HTTPServer(("127.0.0.1", 0), Ranges)
    server.handle_error = lambda *_: None  # GDAL hangs up once it has a file's size.
    print(server.server_port, flush=True)
    server.serve_forever()
