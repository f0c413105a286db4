"""The client's requests: how long it waits for the service, and which of its errors each failure becomes."""

import time
from typing import Any

import httpx

from warmtune._errors import RefusedError, UnavailableError, WarmtuneError
from warmtune._http import Endpoint, Policy, RequestError

_POLICY = Policy(
    accepts=lambda content_type: content_type in ("application/json", "application/octet-stream"),
    retried_statuses=(429, 502, 503, 504),
    first_pause_s=0.05,
    longest_pause_s=5.0,
)
_TIMEOUT = httpx.Timeout(60.0, connect=5.0)
_BRIEF_TIMEOUT = httpx.Timeout(3.0)
_DOWN_S = 10.0
"""After the service was found to be down, brief requests are not sent for this long."""


class Transport:
    """Sends one client's requests, and remembers whether the service was down a moment ago."""

    def __init__(
        self, server: str, token: str | None, patience_s: float, carrier: httpx.BaseTransport | None = None
    ) -> None:
        """A `carrier` replaces the network."""
        self._endpoint = Endpoint(server, token, _POLICY, carrier)
        self.server = self._endpoint.server
        self._patience_s = patience_s
        self._down_until = 0.0

    def send(
        self, method: str, path: str, *, brief: bool = False, once: bool = False, **options: Any
    ) -> httpx.Response:
        """Send a request that is safe to repeat. With `once`, it is not repeated.

        A caller that has an answer to fall back on sets `brief`. Such a request is sent at most once, with a short
        timeout.
        """
        if brief and time.monotonic() < self._down_until:
            raise UnavailableError(f"{self.server} was down a moment ago")
        patience_s = 0.0 if brief or once else self._patience_s
        timeout = _BRIEF_TIMEOUT if brief else _TIMEOUT
        try:
            response = self._endpoint.send(method, path, patience_s=patience_s, timeout=timeout, **options)
        except RequestError as error:
            is_down = error.status in _POLICY.retried_statuses
            self._down_until = time.monotonic() + _DOWN_S if is_down else 0.0
            raise _public_error(error) from None
        self._down_until = 0.0
        return response

    def close(self) -> None:
        self._endpoint.close()


def _public_error(error: RequestError) -> WarmtuneError:
    if error.status >= 500 or error.status in _POLICY.retried_statuses:
        return UnavailableError(error.detail)
    if error.status < 400 or not error.from_service:
        return WarmtuneError(error.detail)
    refusal = RefusedError(error.detail, error.status)
    refusal._fields = tuple(field for field, _ in error.errors)
    return refusal
