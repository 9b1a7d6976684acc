"""A client of GitHub's cache service. It makes the calls that GitHub's own client makes."""

import hashlib
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urljoin

from ci_gpu.model.errors import UserError
from ci_gpu.model.plain_text import plain
from ci_gpu.settings import timeouts

_SERVICE = "/twirp/github.actions.results.api.v1.CacheService/"
_BUSY_STATUSES = (408, 429)


class _TransientError(UserError):
    """A failure that may not recur if the request is retried."""


class GithubCache:
    """Reads and writes the cache entries of one version. Each entry is a single file, not an archive.

    Entries are immutable, so each save uses a new key that consists of a fixed prefix and a random suffix.
    Every failure raises UserError.
    """

    def __init__(self, environ: Mapping[str, str], version: str) -> None:
        self._url = environ.get("ACTIONS_RESULTS_URL", "")
        self._token = environ.get("ACTIONS_RUNTIME_TOKEN", "")
        self._version = hashlib.sha256(version.encode()).hexdigest()
        mode = environ.get("ACTIONS_CACHE_MODE", "").strip().lower()
        self.is_readable = mode not in ("none", "write-only")
        self.is_writable = mode not in ("none", "read")

    def restore(self, prefix: str) -> bytes | None:
        """Downloads the newest entry with this key prefix, or returns None if there is no such entry.

        GitHub searches the current branch first, and then the base or default branch.
        """
        if not self.is_readable:
            raise UserError("this job may not read the cache")
        answer = self._call("GetCacheEntryDownloadURL", key=prefix, restore_keys=[prefix])
        return self._request(_signed_url(answer, "download")) if answer.get("ok") else None

    def save(self, prefix: str, data: bytes) -> None:
        """Stores a new entry with this prefix, for this branch."""
        key = prefix + os.urandom(8).hex()
        reservation = self._call("CreateCacheEntry", key=key)
        _raise_if_refused(reservation)
        headers = {"x-ms-blob-type": "BlockBlob", "Content-Type": "application/octet-stream"}
        self._request(_signed_url(reservation, "upload"), "PUT", data, headers)
        _raise_if_refused(self._call("FinalizeCacheEntryUpload", key=key, size_bytes=str(len(data))))

    def _call(self, method: str, **fields: object) -> dict[str, Any]:
        """Calls one of the service's methods, and returns its answer."""
        if not (self._url and self._token):
            raise UserError("the runner gave no address of a cache service")
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        body = json.dumps({**fields, "version": self._version}).encode()
        try:
            reply = self._request(urljoin(self._url, _SERVICE + method), "POST", body, headers)
            return dict(json.loads(reply))
        except (ValueError, TypeError):
            raise UserError("the cache service's answer is not JSON") from None

    def _request(
        self, url: str, method: str = "GET", body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> bytes:
        """Sends a request, retrying transient failures, and returns the body of the response.

        Error messages never include the URL, because a signed URL is a credential.
        """
        if not url.startswith(("https://", "http://")):
            raise UserError("the cache service gave no address")
        request = urllib.request.Request(url, body, {"User-Agent": "ci-gpu"}, method=method)
        for name, value in headers.items():
            request.add_unredirected_header(name, value)
        for wait_s in timeouts.CACHE_RETRY_WAITS_S:
            try:
                return _send(request)
            except _TransientError:
                time.sleep(wait_s)
        return _send(request)


def _send(request: urllib.request.Request) -> bytes:
    try:
        with urllib.request.urlopen(request, timeout=timeouts.CACHE_REQUEST_S) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        is_transient = error.code >= 500 or error.code in _BUSY_STATUSES
        error_type = _TransientError if is_transient else UserError
        raise error_type(f"the cache service answered {error.code}") from None
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise _TransientError(f"the cache service cannot be reached ({reason})") from None
    except (http.client.HTTPException, ValueError) as error:
        raise _TransientError(f"the cache service's answer is broken ({type(error).__name__})") from None


def _signed_url(answer: Mapping[str, Any], direction: str) -> str:
    """Returns the URL for an upload or a download. Protobuf's JSON allows two spellings of its field."""
    return str(answer.get(f"signed_{direction}_url") or answer.get(f"signed{direction.title()}Url"))


def _raise_if_refused(answer: Mapping[str, Any]) -> None:
    if not answer.get("ok"):
        reason = plain(str(answer.get("message") or "no reason"))
        raise UserError(f"the cache service refused it ({reason[:200]})")
