"""A stand-in for GitHub's cache service and the blob store behind it."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

MAIN = "refs/heads/main"
_PATH = "/twirp/github.actions.results.api.v1.CacheService/"


class Entry(NamedTuple):
    scope: str
    key: str
    version: str
    blob: str


class CacheService(ThreadingHTTPServer):
    """A job's token is its ref, which is its scope. It reads its own scope first, and then main's."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.entries, self.reserved, self.blobs = [], {}, {}
        self.failing = ()  # the calls that get a 503
        self.failures_left = 0  # so many calls of any kind get a 500
        self.is_read_only = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def variables(self, ref):
        return {
            "ACTIONS_RESULTS_URL": self.url,
            "ACTIONS_RUNTIME_TOKEN": ref,
            "ACTIONS_CACHE_SERVICE_V2": "true",
        }

    def _signed(self, blob):
        return f"{self.url}account/container/{blob}?sig=signed-secret"

    def answer(self, method, scope, request):
        key, version = request["key"], request["version"]
        assert re.fullmatch("[^,]{1,512}", key)
        assert re.fullmatch("[0-9a-f]{64}", version)
        if method == "GetCacheEntryDownloadURL":
            for each_scope in (scope, MAIN):
                seen = [e for e in reversed(self.entries) if (e.scope, e.version) == (each_scope, version)]
                found = [e for e in seen if e.key == key]
                found += [
                    e for prefix in request.get("restore_keys", ()) for e in seen if e.key.startswith(prefix)
                ]
                if found:
                    return {
                        "ok": True,
                        "signed_download_url": self._signed(found[0].blob),
                        "matched_key": found[0].key,
                    }
            return {"ok": False}
        if self.is_read_only:
            return {"ok": False, "message": "cache write denied: the token has no writable scope"}
        if method == "CreateCacheEntry":
            if (scope, key, version) in self.reserved:
                return {"ok": False, "message": "already exists"}
            blob = self.reserved[scope, key, version] = f"blob{len(self.reserved)}"
            return {"ok": True, "signed_upload_url": self._signed(blob)}
        blob = self.reserved[scope, key, version]
        assert (method, int(request["size_bytes"])) == ("FinalizeCacheEntryUpload", len(self.blobs[blob]))
        self.entries.append(Entry(scope, key, version, blob))
        return {"ok": True, "entry_id": str(len(self.entries))}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request, method = json.loads(self._body()), self.path.removeprefix(_PATH)
        scope = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.server.failures_left:
            self.server.failures_left -= 1
            self._reply(500, b'{"code":"internal","msg":"no"}')
        elif method in self.server.failing or not scope.startswith("refs/"):
            self._reply(503 if scope.startswith("refs/") else 401, b'{"code":"unavailable","msg":"no"}')
        else:
            self._reply(200, json.dumps(self.server.answer(method, scope, request)).encode())

    def do_PUT(self):
        is_valid = self.headers["x-ms-blob-type"] == "BlockBlob" and "Authorization" not in self.headers
        self.server.blobs[self._blob()] = self._body()
        self._reply(201 if is_valid else 400, b"")

    def do_GET(self):
        self._reply(200, self.server.blobs[self._blob()])

    def _blob(self):
        return re.fullmatch(r"/account/container/(\w+)\?sig=signed-secret.*", self.path)[1]

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
