"""The compile pool: a thread for each warm compiler process, which it feeds, watches and replaces."""

import contextlib
import socket
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from tuner.execution.child import Child, Listener, StoppedError, kill_group
from tuner.execution.compiling.messages import Build, Order, OwnOrder, Setup

_POLL_S = 0.02
_ORDERS_PER_COMPILER = 256
"""A compiler is replaced after this many orders, so that nothing it leaks adds up."""


@dataclass
class _Ticket:
    order: Order | OwnOrder
    future: Future[Build] = field(default_factory=Future)
    users: int = 0


class _Compiler(NamedTuple):
    server: Child
    pid: int
    connection: Connection


class CompilePool:
    limit_s = 120.0

    def __init__(self, setup: Setup, size: int) -> None:
        self._setup = setup
        self._forking = threading.Lock()
        self._start_server()
        self._changed = threading.Condition()
        self._tickets: dict[Path, _Ticket] = {}
        self._queue: deque[_Ticket] = deque()
        self._closed = False
        self._threads = [threading.Thread(target=self._feed, daemon=True) for _ in range(size)]
        for thread in self._threads:
            thread.start()

    def wait_ready(self) -> None:
        with self._forking:
            self._await_server()

    def submit(self, order: Order | OwnOrder, *, urgent: bool = False) -> Future[Build]:
        """Queue an order. Orders for one path share one compilation."""
        with self._changed:
            if self._closed:
                raise RuntimeError("the compile pool is closed")
            if (ticket := self._tickets.get(order.path)) is None:
                ticket = self._tickets[order.path] = _Ticket(order)
                (self._queue.appendleft if urgent else self._queue.append)(ticket)
                self._changed.notify()
            ticket.users += 1
            return ticket.future

    def withdraw(self, future: Future[Build]) -> None:
        """Stop waiting for a compilation. Once nobody waits for it, it is dropped, or killed if it has begun."""
        with self._changed:
            for ticket in [ticket for ticket in self._tickets.values() if ticket.future is future]:
                ticket.users -= 1
                if not ticket.users:
                    del self._tickets[ticket.order.path]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if not self._ready:
            self._server.kill()
        for thread in self._threads:
            thread.join()
        for ticket in self._queue:
            ticket.future.set_exception(RuntimeError("the compile pool is closed"))
        with self._forking:
            self._server.connection.close()
            self._server.kill(grace_s=2)

    def _feed(self) -> None:
        compiler, orders = None, 0
        while ticket := self._next():
            try:
                compiler = compiler or self._fork()
                try:
                    build = self._compile(compiler, ticket)
                except StoppedError:  # The order is not at fault, so a fresh compiler gets it.
                    kill_group(compiler.pid)
                    self._end(compiler)
                    compiler, orders = None, 0
                    compiler = self._fork()
                    build = self._compile(compiler, ticket)
            except (EOFError, OSError):
                build = Build("compile_error", 0.0, "the compiler's process died")
            except RuntimeError as error:
                build = Build("compile_error", 0.0, str(error))
            with self._changed:
                if self._tickets.get(ticket.order.path) is ticket:
                    del self._tickets[ticket.order.path]
            ticket.future.set_result(build)
            orders += 1
            if compiler and (build.status != "ok" or orders >= _ORDERS_PER_COMPILER):
                self._end(compiler)
                compiler, orders = None, 0
        if compiler:
            self._end(compiler)

    def _next(self) -> _Ticket | None:
        with self._changed:
            while not self._closed:
                if not self._queue:
                    self._changed.wait()
                elif (ticket := self._queue.popleft()).users:
                    return ticket
            return None

    def _compile(self, compiler: _Compiler, ticket: _Ticket) -> Build:
        compiler.connection.send(ticket.order)
        listener = Listener(compiler.connection, compiler.pid)
        began = None  # the wait for a CPU timing to finish does not count
        while ticket.users and not self._closed:
            if listener.poll(_POLL_S):
                if isinstance(reply := compiler.connection.recv(), Build):
                    return reply
                began = time.monotonic()
            elif began and time.monotonic() - began > self.limit_s:
                return Build("compile_timeout", self.limit_s, f"compiling took over {self.limit_s:g} s")
        return Build("compile_error", 0.0, "the compilation was withdrawn")

    def _start_server(self) -> None:
        # With no GPU visible, no compiler can make a CUDA context. The driver's own cache is turned off too.
        self._server = Child(
            "tuner.execution.compiling.server", {"CUDA_VISIBLE_DEVICES": "", "CUDA_CACHE_DISABLE": "1"}
        )
        self._server.connection.send(self._setup)
        self._ready = False

    def _await_server(self) -> None:
        if not self._ready:
            try:
                self._server.listener().receive()
            except (EOFError, OSError):
                ending = self._server.kill(grace_s=2)
                if not self._closed:
                    self._server.connection.close()
                    self._start_server()  # The next caller gets a new server.
                raise RuntimeError(f"the compile server did not start ({ending})") from None
            self._ready = True

    def _fork(self) -> _Compiler:
        with self._forking:
            if self._ready and self._server.connection.poll():  # The server never writes unasked, so it has died.
                self._restart_server()
            try:
                return self._ask_for_compiler()
            except StoppedError:
                self._restart_server()
                return self._ask_for_compiler()

    def _restart_server(self) -> None:
        self._server.kill()
        self._server.connection.close()
        self._start_server()

    def _ask_for_compiler(self) -> _Compiler:
        self._await_server()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._server.connection.send(None)
            reduction.send_handle(self._server.connection, theirs.fileno(), self._server.pid)
            return _Compiler(self._server, self._server.listener().receive(), Connection(ours.detach()))

    def _end(self, compiler: _Compiler) -> None:
        compiler.connection.close()
        with self._forking, contextlib.suppress(OSError):
            compiler.server.connection.send(compiler.pid)
