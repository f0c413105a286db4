"""A command's connection, either to a service or to the same routes run in this process over the local store."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx

from service.problems import ProblemError, bad_field, not_found
from warmtune._http import BadAddressError, BadTokenError, Endpoint, Policy, RequestError

if TYPE_CHECKING:
    from service.context import Service
    from service.worker.launch import Process
    from service.worker.supervisor import Supervisor
    from warmtune._runtime.detect import LocalDevice

PATIENCE_S = 30.0
"""How long a service that has answered before may be away, as for a restart."""
REBUILD_S = 120.0
"""How long to wait for a pruned library to be built again."""
MAX_FAILED_STARTS = 6
_POLICY = Policy(
    accepts=lambda content_type: "html" not in content_type,
    retried_statuses=(502, 503, 504),
    first_pause_s=0.5,
    longest_pause_s=0.5,
)


class Connection:
    """Sends a command's requests to a service, and raises each failure as a `ProblemError`."""

    patience_s = PATIENCE_S

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.http = endpoint.http
        self._answered = False

    def call(self, method: str, path: str, **options: Any) -> Any:
        """Send a request, and give the JSON of its answer."""
        return self.send(method, path, **options).json()

    def items(self, path: str, **filters: Any) -> Iterator[Any]:
        """Give every item of a list, fetching its pages as they are needed."""
        while True:
            page = self.call("GET", path, params=filters)
            yield from page["items"]
            if page["next"] is None:
                return
            filters["cursor"] = page["next"]

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send a request. It is repeated only if the service has answered before, so a wrong address fails at once."""
        patience_s = self.patience_s if self._answered else 0.0
        try:
            response = self._endpoint.send(method, path, patience_s=patience_s, **options)
        except RequestError as error:
            status = error.status if error.from_service or error.status >= 500 else 500
            hint = " (give --token, or set WARMTUNE_TOKEN)" if status == 401 else ""
            raise ProblemError(status, error.detail + hint, errors=error.errors) from None
        self._answered = True
        return response

    def built_schedule(self, schedule_id: str) -> Any:
        """Give a schedule. If its library was pruned, first wait for a worker to build it again."""
        if not schedule_id.strip("."):
            raise not_found("schedule", schedule_id)
        route, deadline = f"/v1/schedules/{quote(schedule_id, safe='')}", time.monotonic() + REBUILD_S
        while (schedule := self.call("GET", route)).get("pruned"):
            try:
                self.send("GET", f"{route}/source")
            except ProblemError as problem:
                if problem.status != 409 or schedule["rebuild_error"] or time.monotonic() > deadline:
                    raise
                self.offer(schedule["device"])
                self.need_worker()
                time.sleep(0.2)
        return schedule

    def offer(self, device: str) -> str:
        """Give the value for the `device` field of a request that tunes on the device that the user chose."""
        return device

    def need_worker(self) -> None:
        """A command calls this while it waits for a job. On the local store, the first call starts a worker."""


class LocalConnection(Connection):
    """Runs the service's routes in this process, over the local store."""

    patience_s = 0.0

    def __init__(self, service: "Service", stack: ExitStack, waiting: "dict[LocalDevice, Process]") -> None:
        from service.http.app import create_app

        transport = _InProcess(httpx.ASGITransport(create_app(service, guarded=False)))
        super().__init__(Endpoint("http://localhost", None, _POLICY, transport))
        self.service = service
        self._stack, self._waiting = stack, waiting
        stack.callback(service.misses.flush)
        self._devices: list[LocalDevice] = []
        self._supervisor: Supervisor | None = None

    def offer(self, device: str) -> str:
        from history_db import devices

        self._devices = chosen = _devices_like(device)
        with self.service.database.write() as connection:
            devices.offer(connection, chosen[0].device)
        return chosen[0].device.id

    def need_worker(self) -> None:
        from service.worker.supervisor import Supervisor

        if self._supervisor is None:
            self._supervisor = self._stack.enter_context(Supervisor(self.service, self._devices, self._waiting))
        elif self._supervisor.failed_starts >= MAX_FAILED_STARTS:
            raise ProblemError(500, "the worker keeps dying; its messages are above")


def _devices_like(choice: str) -> "list[LocalDevice]":
    """The first local device that was chosen, and the others of its model."""
    from service.worker.launch import choose_devices

    chosen = choose_devices([choice])
    return [local for local in chosen if local.device == chosen[0].device]


class _InProcess(httpx.BaseTransport):
    """Passes requests to an ASGI application on an event loop, since httpx reaches one only from asynchronous code."""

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
def connect(server: str | None, token: str | None, *, tuning_on: str | None = None) -> Iterator[Connection]:
    """Connect to the service at `server`, or to the local store if there is no address.

    A command that expects to tune names its device in `tuning_on`, so that a local worker can start at once.
    """
    if server is None:
        from service.logs import configure_logs
        from service.settings import load_settings
        from service.worker.launch import head_start

        settings = load_settings().unobtrusive()
        configure_logs(settings)
        with ExitStack() as stack:
            waiting = stack.enter_context(head_start(settings, _devices_like(tuning_on) if tuning_on else []))
            from service.context import open_service

            yield LocalConnection(open_service(settings), stack, waiting)
        return
    try:
        endpoint = Endpoint(server, token, _POLICY)
    except BadAddressError as error:
        raise bad_field("--server", error.reason) from None
    except BadTokenError as error:
        raise bad_field("--token", str(error)) from None
    with closing(endpoint):
        yield Connection(endpoint)
