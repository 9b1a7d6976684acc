"""GitHub's cache service, by the calls that its own client makes."""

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


class _Unavailable(UserError):
    """A failure that may be over at the next attempt."""


class GithubCache:
    """An entry is one file, as it is. Entries never change, so each has a new key after a lasting prefix."""

    def __init__(self, environ: Mapping[str, str], version: str) -> None:
        self._url, self._token = (
            environ.get("ACTIONS_RESULTS_URL", ""),
            environ.get("ACTIONS_RUNTIME_TOKEN", ""),
        )
        self._version = hashlib.sha256(version.encode()).hexdigest()
        mode = environ.get("ACTIONS_CACHE_MODE", "").strip().lower()
        self.is_readable = mode not in ("none", "write-only")
        self.is_writable = mode not in ("none", "read")

    def restore(self, prefix: str) -> bytes | None:
        """The newest entry of this branch, or else of the base or the default branch. Raises UserError."""
        if not self.is_readable:
            raise UserError("this job may not read the cache")
        answer = self._call("GetCacheEntryDownloadURL", key=prefix, restore_keys=[prefix])
        return self._request(_signed_url(answer, "download")) if answer.get("ok") else None

    def save(self, prefix: str, data: bytes) -> None:
        """Raises UserError."""
        key = prefix + os.urandom(8).hex()
        url = _signed_url(_accepted(self._call("CreateCacheEntry", key=key)), "upload")
        self._request(
            url, "PUT", data, {"x-ms-blob-type": "BlockBlob", "Content-Type": "application/octet-stream"}
        )
        _accepted(self._call("FinalizeCacheEntryUpload", key=key, size_bytes=str(len(data))))

    def _call(self, method: str, **fields: object) -> dict[str, Any]:
        if not (self._url and self._token):
            raise UserError("the runner gave no address of a cache service")
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        body = json.dumps({**fields, "version": self._version}).encode()
        try:
            return dict(
                json.loads(self._request(urljoin(self._url, _SERVICE + method), "POST", body, headers))
            )
        except (ValueError, TypeError):
            raise UserError("the cache service's answer is not JSON") from None

    def _request(
        self, url: str, method: str = "GET", body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> bytes:
        """No message has the address, which is signed."""
        if not url.startswith(("https://", "http://")):
            raise UserError("the cache service gave no address")
        request = urllib.request.Request(url, body, {"User-Agent": "ci-gpu"}, method=method)
        for name, value in headers.items():
            request.add_unredirected_header(name, value)
        for wait_s in timeouts.CACHE_RETRY_WAITS_S:
            try:
                return _send(request)
            except _Unavailable:
                time.sleep(wait_s)
        return _send(request)


def _send(request: urllib.request.Request) -> bytes:
    try:
        with urllib.request.urlopen(request, timeout=timeouts.CACHE_REQUEST_S) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        kind = _Unavailable if error.code >= 500 or error.code in _BUSY_STATUSES else UserError
        raise kind(f"the cache service answered {error.code}") from None
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise _Unavailable(f"the cache service cannot be reached ({reason})") from None
    except (http.client.HTTPException, ValueError) as error:
        raise _Unavailable(f"the cache service's answer is broken ({type(error).__name__})") from None


def _signed_url(answer: Mapping[str, Any], way: str) -> str:
    """Protobuf's JSON allows both spellings."""
    return str(answer.get(f"signed_{way}_url") or answer.get(f"signed{way.title()}Url"))


def _accepted(answer: dict[str, Any]) -> dict[str, Any]:
    if not answer.get("ok"):
        raise UserError(
            f"the cache service refused it ({plain(str(answer.get('message') or 'no reason'))[:200]})"
        )
    return answer
