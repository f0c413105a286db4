"""The transport that the client and the commands share, against mock services and proxies on loopback."""

import os
import sys

import httpx
import pytest
import tenacity

import warmtune
from service.cli.connection import connect
from service.problems import ProblemError
from tests.client.served import JSON, held_port, mock
from warmtune._http import proxy_for

JOB = dict.fromkeys(("id", "workload", "device", "trials", "seconds", "best", "stop_reason", "error"))
QUEUED = 200, JSON, JOB | {"status": "queued"}
ELSEWHERE = "http://service.invalid:8000"
"""Only the mock proxy is ever asked for this address."""


def problem(status, **headers):
    return status, {"Content-Type": "application/problem+json", **headers}, {"detail": "not now", "errors": []}


def through_client(server):
    with warmtune.Client(server, token="secret", patience_s=0) as client:
        return client.job("7").status


def through_command(server):
    with connect(server, "secret") as connection:
        return connection.call("GET", "/v1/jobs/7")["status"]


both = pytest.mark.parametrize("ask", [through_client, through_command])
FAILURES = (warmtune.UnavailableError, ProblemError)


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def pauses(monkeypatch):
    pauses, retrying = [], tenacity.Retrying
    monkeypatch.setattr(tenacity, "Retrying", lambda **options: retrying(sleep=pauses.append, **options))
    return pauses


@both
@pytest.mark.parametrize(("variable", "scheme"), [("HTTP_PROXY", "http"), ("all_proxy", "socks5")])
def test_loopback_is_reached_directly_whatever_the_proxy(monkeypatch, ask, variable, scheme):
    with mock(QUEUED) as (server, served), mock((502, {}, "")) as (proxy, proxied):
        monkeypatch.setenv(variable, proxy.replace("http", scheme))
        assert ask(server) == "queued"
    assert (served, proxied) == ([("/v1/jobs/7", "Bearer secret", None)], [])


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [
        *(
            (host, True)
            for host in ("LocalHost", "a.localhost.", "127.8.0.1", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0")
        ),
        *((host, True) for host in ("gpu.lab.invalid", "box.invalid:81")),
        *((host, False) for host in ("localhost.invalid", "notlocalhost", "box.invalid:82", "192.0.2.1")),
    ],
)
def test_only_this_host_and_those_in_no_proxy_go_direct(monkeypatch, host, is_direct):
    monkeypatch.setenv("ALL_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", ".lab.invalid, box.invalid:81")
    expected = None if is_direct else ("http://proxy.invalid:3128", "ALL_PROXY")
    assert proxy_for(httpx.URL(f"http://{host}")) == expected


@both
def test_another_host_is_reached_through_the_proxy_and_its_faults_are_named(monkeypatch, ask):
    with mock(QUEUED, (502, {}, "Bad Gateway")) as (proxy, proxied):
        monkeypatch.setenv("HTTP_PROXY", proxy.replace("//", "//me:password@"))
        assert ask(ELSEWHERE) == "queued"
        with pytest.raises(FAILURES, match=rf"answered 502 through the proxy {proxy} \(set by HTTP_PROXY\)"):
            ask(ELSEWHERE)
    assert proxied[0].path == f"{ELSEWHERE}/v1/jobs/7"

    monkeypatch.setitem(sys.modules, "socksio", None)
    with held_port() as closed:
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for scheme, message in (
            ("http", f"cannot reach {ELSEWHERE} through the proxy http://{address}"),
            ("socks5", "cannot use the proxy socks5:.*needs the package socksio.*add service.invalid to NO_PROXY"),
            ("gopher", "cannot use the proxy gopher:.*not a proxy's URL"),
        ):
            monkeypatch.setenv("HTTP_PROXY", f"{scheme}://{address}")
            with pytest.raises(FAILURES, match=message):
                ask(ELSEWHERE)


def test_the_client_backs_off_and_waits_as_long_as_it_is_asked_to(pauses):
    with mock((502, {}, ""), problem(503), problem(429, **{"Retry-After": "7"}), QUEUED) as (server, _):
        assert warmtune.Client(server).job("7").status == "queued"
    assert all(least <= pause <= 1.5 * least for pause, least in zip(pauses, (0.05, 0.1, 7), strict=True))


def test_a_command_waits_only_for_a_service_that_has_answered_and_not_for_a_full_queue(pauses):
    answers = problem(503), QUEUED, problem(503), QUEUED, problem(429)
    with mock(*answers) as (server, seen), connect(server, None) as connection:
        with pytest.raises(ProblemError, match="not now"):
            connection.call("GET", "/")
        assert [connection.call("GET", "/")["status"] for _ in range(2)] == ["queued"] * 2
        with pytest.raises(ProblemError, match="not now"):
            connection.call("GET", "/")
    assert (len(seen), len(pauses)) == (5, 1)


@pytest.mark.parametrize(
    ("answer", "error", "command_status"),
    [
        (problem(401), warmtune.RefusedError, 401),
        (problem(500), warmtune.UnavailableError, 500),
        ((404, {"Content-Type": "application/problem+json"}, []), warmtune.WarmtuneError, 500),
        ((200, {"Content-Type": "text/html"}, ""), warmtune.WarmtuneError, 500),
    ],
)
def test_an_answer_that_will_not_change_is_not_asked_for_again(answer, error, command_status):
    with mock(answer) as (server, seen):
        with pytest.raises(error) as raised:
            warmtune.Client(server).job("7")
        with pytest.raises(ProblemError) as problem_raised:
            through_command(server)
    assert (type(raised.value), problem_raised.value.status, len(seen)) == (error, command_status, 2)
