"""Copies of the project, and a package index of the test's own."""

import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.program import ROOT, need_program

SHIPPED = "ci_gpu scripts requirements github-action buildkite-hooks integrations action.yml"
PACKAGING = "ci_gpu_command.py pytest_ci_gpu.py pyproject.toml README.md LICENSE"


def copy_checkout(folder):
    folder.mkdir(exist_ok=True)
    for name in f"{SHIPPED} {PACKAGING}".split():
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def index_settings():
    """How this machine reaches its package index."""
    pattern = r"(PIP|UV|SSL)_\w+|REQUESTS_CA_BUNDLE|(?i:\w+_proxy)|HOME"
    return {name: value for name, value in os.environ.items() if re.fullmatch(pattern, name)}


def fill_cache(checkout):
    """Has the launcher install the real locks, and returns its cache, which is beside the checkout."""
    folder = checkout.parent
    (folder / "uv").symlink_to(need_program("uv"))
    env = index_settings() | {"PATH": f"{folder}:/usr/bin:/bin", "CI_GPU_PYTHON": sys.executable}
    env |= {"CI_GPU_CACHE_DIR": str(folder / "cache"), "_CI_GPU_EXPORTS": "1"}
    done = subprocess.run([checkout / "scripts/ci-gpu", "--version"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "cache"


def _wheel(name):
    files = {
        f"{name}.py": "",
        f"{name}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{name}-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return content.getvalue()


class Index(ThreadingHTTPServer):
    """Serves an empty package for each lock, on loopback."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.wheels = {name: _wheel(name) for name in ("for_base", "for_export")}
        self.downloads = []  # (package, client)
        self.asked = threading.Event()
        self.answering = threading.Event()
        self.answering.set()
        url = f"http://robot:hunter2@127.0.0.1:{self.server_port}/simple"
        self.settings = {"PIP_INDEX_URL": url, "PIP_CONFIG_FILE": os.devnull}
        self.settings |= {"UV_DEFAULT_INDEX": url, "UV_NO_CONFIG": "1"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def pin_in(self, checkout):
        for name, wheel in self.wheels.items():
            lock = checkout / "requirements" / f"{name.removeprefix('for_')}.txt"
            lock.write_text(f"{name}==1 --hash=sha256:{hashlib.sha256(wheel).hexdigest()}\n")

    def close(self):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """An installer that is killed hangs up."""


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(405)

    def do_GET(self):
        self.server.asked.set()
        self.server.answering.wait()
        name = re.search(r"for.(base|export)|$", self.path)[0].replace("-", "_")
        if name not in self.server.wheels:
            self.send_error(404)
            return
        wheel = f"{name}-1-py3-none-any.whl"
        body = f'<a href="/{wheel}">{wheel}</a>'.encode()
        if self.path.endswith(".whl"):
            body = self.server.wheels[name]
            self.server.downloads.append((name, self.headers["User-Agent"].partition("/")[0]))
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
