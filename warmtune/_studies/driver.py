"""Drives a study to its end. If the service is down, the cache answers, or else a plain search in this process."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

from warmtune._client import Client
from warmtune._errors import JobError, RefusedError, UnavailableError
from warmtune._studies.offline import PlainSearch
from warmtune._studies.question import Best, Outcome, Question, Settings

Measure = Callable[[Sequence[Settings]], Iterable[Outcome]]
"""Tries a batch of configs. The outcomes that it gives before it raises an error are kept."""

_JSON = {"Content-Type": "application/json"}


def run_study(question: Question, measure: Measure, client: Client | None, count: int) -> Best:
    """Give the fastest config, measuring up to `count` at a time. Raises `JobError` if none of them works."""
    from warmtune._local import LocalClient, is_installed

    client = client or _default_client(*map(os.environ.get, ("WARMTUNE_SERVER", "WARMTUNE_TOKEN", "WARMTUNE_HOME")))
    body, is_local = question.to_json(), isinstance(client, LocalClient)
    known = client._cache.answer(f"study {body}") if question.history else None
    if known and is_local:  # starting the service would take seconds
        return Best(**known)
    outcomes: list[Outcome] = []
    try:
        best = _ask_and_tell(client, body, measure, count, outcomes, brief=known is not None)
    except UnavailableError as error:
        if known:
            return Best(**known)
        if is_installed() or not is_local:
            warnings.warn(f"warmtune is tuning {question.kernel} without its history: {error}", stacklevel=3)
        best = _search_here(Question(**json.loads(body)), measure, count, outcomes)
    if best is None:
        example = f", such as {outcomes[0].config} ({outcomes[0].status}: {outcomes[0].message})" if outcomes else ""
        raise JobError(f"no config of {question.kernel} works: all that were tried have failed{example}")
    client._cache.keep(f"study {body}", asdict(best))
    return best


@functools.cache
def _default_client(server: str | None, token: str | None, home: str | None) -> Client:
    """Give the one client that a process uses under these settings."""
    from warmtune._local import LocalClient

    return Client(server, token=token, patience_s=5.0) if server else LocalClient()


def _ask_and_tell(
    client: Client, body: str, measure: Measure, count: int, outcomes: list[Outcome], *, brief: bool
) -> Best | None:
    """Run the study on the service, adding each trial to `outcomes`."""

    def post(path: str, **options: Any) -> Any:
        return client._transport.send("POST", f"/v1/studies{path}", **options).json()

    def tell(told: Sequence[Outcome]) -> Any:
        return post(f"/{study['id']}/tell", content=json.dumps({"trials": list(map(vars, told))}), headers=_JSON)

    try:
        study = post("", content=body, headers=_JSON, brief=brief, once=True)
    except RefusedError as refusal:
        if refusal.status != 404:
            raise
        raise UnavailableError(f"{client._transport.server} is of a release that has no studies") from None
    while study["status"] == "running":
        configs, first = post(f"/{study['id']}/ask", json={"count": count})["configs"], len(outcomes)
        try:
            outcomes.extend(measure(configs) if configs else ())
        except BaseException:
            with contextlib.suppress(UnavailableError):
                tell(outcomes[first:])
            raise
        study = tell(outcomes[first:])
    return Best(study["best"]["config"], study["best"]["latency_us"]) if study["best"] else None


def _search_here(question: Question, measure: Measure, count: int, outcomes: list[Outcome]) -> Best | None:
    search = PlainSearch(question)
    while batch := search.propose(outcomes, count):
        outcomes.extend(measure(batch))
    working = (Best(dict(outcome.config), outcome.latency_us) for outcome in outcomes if outcome.latency_us)
    return min(working, key=lambda best: best.latency_us, default=None)
