"""A real service on a loopback port, which can be made to fail, and real kernels to store in it without a search."""

import json
import socket
import threading
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import uvicorn

from benchmarks.harness.processes import wait_for
from service.http.app import create_app
from tests.fixtures import Scripted
from tuner.kernels.compiler import compile_kernel
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload
from tuner.task import Winner

JSON = {"Content-Type": "application/json"}
Request = namedtuple("Request", "path authorization body")


@contextmanager
def mock(*answers):
    """Serve these (status, headers, body) in turn, repeating the last. Gives the address and the requests seen."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answers[min(len(seen), len(answers) - 1)]
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append(Request(self.path, self.headers["Authorization"], json.loads(sent or "null")))
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def held_port():
    """A socket that refuses connections, and keeps its port from any other test that asks for a free one."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Served:
    """The next `losing` requests are carried out, but answered as by a proxy that lost the reply."""

    def __init__(self, store):
        self.store, self.losing, self.paths = store, 0, []
        self._app = create_app(store.service)
        self._port = held_port()
        self.url = f"http://127.0.0.1:{self._port.getsockname()[1]}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._port.close()

    def start(self):
        self._server = uvicorn.Server(uvicorn.Config(self._answer, interface="asgi3", lifespan="off", log_config=None))
        listener = socket.create_server(self._port.getsockname())
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_for(lambda: self._server.started, every_s=0.005)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    async def _answer(self, scope, receive, send):
        self.paths.append(scope["path"])
        if not self.losing:
            return await self._app(scope, receive, send)
        self.losing -= 1

        async def lose(message):
            pass

        await self._app(scope, receive, lose)
        await send({"type": "http.response.start", "status": 502, "headers": []})
        return await send({"type": "http.response.body", "body": b"Bad Gateway"})


class Compiled(Scripted):
    """A tuner whose winner is the config with the most workspace, compiled for real."""

    def __init__(self, device, path, family=None, latency_us=10.0):
        super().__init__([(1.0, latency_us)])
        self.device, self.path, self.family = device, path, family

    def run(self, task, *callbacks):
        result, space = super().run(task, *callbacks), KernelSpace(task.workload, self.device)
        configs = (config for config in space.sample() if self.family in (None, config.family))
        config = max(configs, key=lambda config: space.plan(config).workspace_bytes)
        source = compile_kernel(space.kernel(config), generic=False, path=self.path)
        sizes = space.plan(config).workspace_bytes, space.kernel(config).packed_bytes
        return replace(
            result, winner=Winner(config, 1, result.winner.latency_us, *sizes, source, self.path.read_bytes())
        )


def store_kernel(store, device, fields, folder, **options):
    job = store.submit(fields, device=device.id, force=True)
    job = store.run(job, Compiled(device, folder / f"{job['id']}.so", **options))
    assert job["status"] == "succeeded", job["error"]
    return parse_workload(fields)
