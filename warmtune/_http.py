"""HTTP requests to a service, with retries. The client and the commands both send theirs through `Endpoint`."""

import contextlib
import ipaddress
import json
import random
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import httpx
import tenacity

_PROBLEM = "application/problem+json"
_BATCH_ITEMS = 1000
_BATCH_BYTES = 400_000


class BadAddressError(ValueError):
    """A server's address is not an HTTP URL. `reason` says why without repeating the address."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class BadTokenError(ValueError):
    """A token has characters that a header cannot carry."""


class RequestError(Exception):
    """A request got no answer that can be used. If nothing answered at all, `status` is 503."""

    def __init__(
        self,
        status: int,
        detail: str,
        *,
        errors: Sequence[tuple[str, str]] = (),
        from_service: bool = False,
        retry_after_s: float = 0.0,
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.errors = errors
        """The field and message for each part of the request that is at fault."""
        self.from_service = from_service
        """Whether warmtune itself described the problem, rather than a proxy or another program."""
        self.retry_after_s = retry_after_s


class Policy(NamedTuple):
    """Which answers a caller can use, and after which it sends its request again."""

    accepts: Callable[[str], bool]
    """Whether a successful answer with this content type can be the service's."""
    retried_statuses: tuple[int, ...]
    first_pause_s: float
    longest_pause_s: float


class Proxy(NamedTuple):
    """A proxy that the environment names."""

    url: str
    variable: str

    def __str__(self) -> str:
        """Describe the proxy without its user name and password."""
        scheme, _, rest = self.url.partition("://")
        return f"the proxy {scheme}://{rest.rpartition('@')[2]} (set by {self.variable})"


class Endpoint:
    """One service's address and the connections to it. A `transport` replaces the network."""

    def __init__(
        self, server: str, token: str | None, policy: Policy, transport: httpx.BaseTransport | None = None
    ) -> None:
        if token and not (token.isascii() and token.strip().isprintable()):
            raise BadTokenError("that is not a token")
        url = _parse_address(server)
        self.server = str(url.copy_with(userinfo=b"")).rstrip("/")
        self._policy = policy
        self._proxy_fault: str | None = None
        proxy = proxy_for(url)
        self._through = f" through {proxy}" if proxy else ""
        # Loading the certificates takes a tenth of a second, and a plain HTTP connection never uses them.
        uses_tls = url.scheme == "https"
        try:
            transport = transport or httpx.HTTPTransport(verify=uses_tls, proxy=proxy.url if proxy else None)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            if proxy is None:
                raise
            cause = "SOCKS needs the package socksio" if isinstance(error, ImportError) else "it is not a proxy's URL"
            self._proxy_fault = f"cannot use {proxy}: {cause}; to go direct, add {url.host} to NO_PROXY"
            transport = httpx.BaseTransport()
        headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=60, transport=transport)

    def send(self, method: str, path: str, *, patience_s: float, **options: Any) -> httpx.Response:
        """Send a request that is safe to repeat, for up to `patience_s` seconds. Raises `RequestError`."""
        if self._proxy_fault:
            raise RequestError(503, self._proxy_fault)
        policy, deadline = self._policy, time.monotonic() + patience_s
        backoff = tenacity.wait_exponential(multiplier=policy.first_pause_s, max=policy.longest_pause_s)

        def may_pass(error: BaseException) -> bool:
            if not isinstance(error, RequestError):
                return False
            is_being_rebuilt = error.status == 409 and error.retry_after_s > 0
            return error.status in policy.retried_statuses or is_being_rebuilt

        def pause_s(state: tenacity.RetryCallState) -> float:
            error = state.outcome.exception() if state.outcome else None
            assert isinstance(error, RequestError)
            # The pause is random, so that the clients of a restarted service do not all come back at once.
            wanted_s = max(backoff(state), error.retry_after_s) * random.uniform(1.0, 1.5)
            return max(0.0, min(wanted_s, deadline - time.monotonic()))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(may_pass),
            wait=pause_s,
            stop=lambda _: time.monotonic() >= deadline,
            reraise=True,
        )
        return retrying(self._send_once, method, path, **options)

    def close(self) -> None:
        self.http.close()

    def _send_once(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self.http.request(method, path, **options)
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            raise RequestError(503, f"cannot reach {self.server}{self._through}: {cause}") from None
        status, content_type = response.status_code, response.headers.get("content-type", "")
        if response.is_success and self._policy.accepts(content_type):
            return response
        retry_after_s = 0.0
        with contextlib.suppress(KeyError, ValueError):
            retry_after_s = float(response.headers["Retry-After"])
        if content_type == _PROBLEM:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                problem = response.json()
                detail = str(problem["detail"])
                errors = [(each["field"], each["message"]) for each in problem.get("errors", ())]
                raise RequestError(status, detail, errors=errors, from_service=True, retry_after_s=retry_after_s)
        detail = f"{self.server} answered {status}{self._through}, and not as warmtune does"
        raise RequestError(status, detail, retry_after_s=retry_after_s)


def in_batches(workloads: Iterable[Any]) -> Iterator[list[Any]]:
    """Split workloads, given as JSON values, into lists that each fit the service's limits on one request."""
    batch: list[Any] = []
    size = 0
    for workload in workloads:
        length = len(json.dumps(workload))
        if batch and (len(batch) == _BATCH_ITEMS or size + length > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(workload)
        size += length
    if batch:
        yield batch


def prune_all(prune_part: Callable[[str | None], Any]) -> dict[str, int]:
    """Sum what is dropped of a store, given a function that sends a cursor to `/v1/prune` and gives the answer."""
    answers = [prune_part(None)]
    while answers[-1]["next"] is not None:
        answers.append(prune_part(answers[-1]["next"]))
    return {name: sum(answer[name] for answer in answers) for name in ("trials", "jobs", "models", "libraries")}


def proxy_for(url: httpx.URL) -> Proxy | None:
    """The proxy through which to reach this URL. This host is never reached through one, which would see the token."""
    if _is_this_host(url.host) or any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode()))):
        return None
    proxies = urllib.request.getproxies()
    for scheme in (url.scheme, "all"):
        if address := proxies.get(scheme):
            return Proxy(address if "://" in address else f"http://{address}", f"{scheme.upper()}_PROXY")
    return None


def _is_this_host(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _parse_address(server: str) -> httpx.URL:
    try:
        url = httpx.URL(server if "://" in server else f"http://{server}")
    except httpx.InvalidURL as error:
        raise BadAddressError(f"{server!r} is not a URL: {error}", str(error)) from None
    if url.scheme not in ("http", "https") or not url.host:
        raise BadAddressError(f"{server!r} is not an http or https URL", "should be an http or https URL")
    return url
