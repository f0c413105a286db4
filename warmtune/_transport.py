"""Requests to the service, sent again while it is down or full."""

import contextlib
import random
import time
from typing import Any

import httpx

from warmtune._errors import RefusedError, UnavailableError, WarmtuneError

_PASSING = (429, 502, 503, 504)
_TIMEOUT = httpx.Timeout(60.0, connect=5.0)
_BRIEF_TIMEOUT = httpx.Timeout(3.0)
_LONGEST_PAUSE_S = 5.0
_DOWN_S = 10.0
"""After a failure, those who have an answer to fall back on do not ask for this long."""


class Transport:
    def __init__(self, server: str, token: str | None, patience_s: float) -> None:
        if token and not (token.isascii() and token.strip().isprintable()):
            raise ValueError("that is not a token")
        headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        try:
            url = httpx.URL(server if "://" in server else f"http://{server}")
        except httpx.InvalidURL as error:
            raise ValueError(f"{server!r} is not a URL: {error}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(f"{server!r} is not an http or https URL")
        self._http = httpx.Client(base_url=url, headers=headers)
        self.server = str(url.copy_with(userinfo=b"")).rstrip("/")
        self._patience_s = patience_s
        self._down_until = 0.0

    def send(self, method: str, path: str, *, brief: bool = False, **options: Any) -> httpx.Response:
        """The request must be safe to repeat. With `brief`, it is tried at most once, and not waited for long."""
        if brief and time.monotonic() < self._down_until:
            raise UnavailableError(f"{self.server} was down a moment ago")
        deadline, pause_s = time.monotonic() + (0.0 if brief else self._patience_s), 0.05
        while True:
            try:
                response = self._http.request(method, path, timeout=_BRIEF_TIMEOUT if brief else _TIMEOUT, **options)
            except httpx.RequestError as error:
                why = f"cannot reach {self.server}: {str(error) or type(error).__name__}"
            else:
                if response.status_code not in _PASSING:
                    self._down_until = 0.0
                    return self._checked(response)
                why = self._detail(response)
                with contextlib.suppress(KeyError, ValueError):
                    pause_s = max(pause_s, float(response.headers["Retry-After"]))
            if (left_s := deadline - time.monotonic()) <= 0:
                self._down_until = time.monotonic() + _DOWN_S
                raise UnavailableError(why)
            # At random, so that the clients of a restarted service do not all come back at once.
            time.sleep(min(pause_s * random.uniform(1.0, 1.5), left_s))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def close(self) -> None:
        self._http.close()

    def _checked(self, response: httpx.Response) -> httpx.Response:
        kind = response.headers.get("content-type", "")
        if response.is_success and kind in ("application/json", "application/octet-stream"):
            return response
        if response.is_client_error and kind == "application/problem+json":
            raise RefusedError(self._detail(response), response.status_code)
        raise (UnavailableError if response.is_server_error else WarmtuneError)(self._detail(response))

    def _detail(self, response: httpx.Response) -> str:
        if response.headers.get("content-type") == "application/problem+json":
            with contextlib.suppress(ValueError, KeyError, TypeError):
                return str(response.json()["detail"])
        return f"{self.server} answered {response.status_code}, and not as warmtune does"
