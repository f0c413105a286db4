"""What a command talks to: a service, or the same routes in this process, over the local store."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import httpx

from service.problems import ProblemError, bad_field

if TYPE_CHECKING:
    from service.context import Service
    from service.worker.supervisor import Supervisor
    from warmtune._runtime.detect import LocalDevice

PATIENCE_S = 30.0
"""How long a service that has answered before may be away, as for a restart."""
MAX_FAILED_STARTS = 6


class Connection:
    patience_s = PATIENCE_S

    def __init__(self, http: httpx.Client) -> None:
        self.http = http
        self._answered = False

    def call(self, method: str, path: str, **options: Any) -> Any:
        """The answer's JSON. A problem is raised as `ProblemError`."""
        return self.send(method, path, **options).json()

    def items(self, path: str, **filters: Any) -> Iterator[Any]:
        """Every item of a list, page after page."""
        while True:
            page = self.call("GET", path, params=filters)
            yield from page["items"]
            if page["next"] is None:
                return
            filters["cursor"] = page["next"]

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        deadline = time.monotonic() + (self.patience_s if self._answered else 0.0)
        while True:
            try:
                return self._send_once(method, path, **options)
            except ProblemError as problem:
                if problem.status not in (502, 503, 504) or time.monotonic() >= deadline:
                    raise
            time.sleep(0.5)

    def offer(self, device: str) -> str:
        """What to put in the `device` field of a request that tunes."""
        return device

    def need_worker(self) -> None:
        """Call it while waiting for a job. On the local store, the first call starts a worker."""

    def _send_once(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self.http.request(method, path, **options)
        except httpx.RequestError as error:
            raise ProblemError(503, f"cannot reach {self.http.base_url}: {error}") from None
        kind = response.headers.get("content-type", "")
        if response.is_success and "html" not in kind:
            self._answered = True
            return response
        if kind != "application/problem+json":
            status = response.status_code if response.is_server_error else 500
            raise ProblemError(
                status, f"{self.http.base_url} answered {response.status_code}, and not as warmtune does"
            )
        problem = response.json()
        hint = " (give --token, or set WARMTUNE_TOKEN)" if response.status_code == 401 else ""
        errors = [(error["field"], error["message"]) for error in problem["errors"]]
        raise ProblemError(response.status_code, problem["detail"] + hint, errors=errors)


class LocalConnection(Connection):
    patience_s = 0.0

    def __init__(self, service: "Service", stack: ExitStack) -> None:
        from service.http.app import create_app

        transport = _InProcess(httpx.ASGITransport(create_app(service, guarded=False)))
        super().__init__(httpx.Client(transport=transport, base_url="http://localhost", trust_env=False))
        self.service = service
        self._stack = stack
        self._devices: list[LocalDevice] = []
        self._supervisor: Supervisor | None = None

    def offer(self, device: str) -> str:
        from history_db import devices
        from service.worker.supervisor import choose_devices

        chosen = choose_devices([device])
        self._devices = [local for local in chosen if local.device == chosen[0].device]
        with self.service.database.write() as connection:
            devices.offer(connection, chosen[0].device)
        return chosen[0].device.id

    def need_worker(self) -> None:
        from service.worker.supervisor import Supervisor

        if self._supervisor is None:
            self._supervisor = self._stack.enter_context(Supervisor(self.service, self._devices))
        elif self._supervisor.failed_starts >= MAX_FAILED_STARTS:
            raise ProblemError(500, "the worker keeps dying; its messages are above")


class _InProcess(httpx.BaseTransport):
    """httpx reaches an ASGI application only from asynchronous code."""

    def __init__(self, transport: httpx.ASGITransport) -> None:
        self._transport = transport
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="local-service", daemon=True).start()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request.read()
        return asyncio.run_coroutine_threadsafe(self._exchange(request), self._loop).result()

    async def _exchange(self, request: httpx.Request) -> httpx.Response:
        response = await self._transport.handle_async_request(request)
        return httpx.Response(response.status_code, headers=response.headers, content=await response.aread())


@contextmanager
def connect(server: str | None, token: str | None) -> Iterator[Connection]:
    if server is None:
        from service.context import open_service
        from service.logs import configure_logs
        from service.settings import load_settings

        settings = load_settings()
        if "log_level" not in settings.model_fields_set:
            settings = settings.model_copy(update={"log_level": "warning"})
        configure_logs(settings)
        with ExitStack() as stack:
            yield LocalConnection(open_service(settings), stack)
        return
    if token and not (token.isascii() and token.strip().isprintable()):
        raise bad_field("--token", "that is not a token")
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    try:
        url = httpx.URL(server if "://" in server else f"http://{server}")
    except httpx.InvalidURL as error:
        raise bad_field("--server", str(error)) from None
    if url.scheme not in ("http", "https") or not url.host:
        raise bad_field("--server", "should be an http or https URL")
    with httpx.Client(base_url=url, headers=headers, timeout=60) as http:
        yield Connection(http)
