"""Reading a page without a browser, and a store with something on every page."""

import csv
import html
import io
import json
import re

from history_db import tokens
from tests.fixtures import GPU, Scripted, matmul
from tuner.records import Config, Trial
from tuner.task import Result, Winner

COLD = [(2.0, 300.0), (10.0, 104.0), (18.0, 100.0)]
"""Within 5% of 100 µs after 10 s."""
WARM = [(0.5, 110.0), (1.5, 102.0)]
MARKUP = """=1+1 </pre></script><img src=x onerror='document.title="ran"'><b id="injected">&amp;</b>"""


def element(page, attribute):
    """The markup of the first element that has the attribute, given as it is written."""
    opening = re.search(rf"<(\w+)[^<>]*\s{re.escape(attribute)}[^<>]*>", page)
    assert opening, f"no element has {attribute}"
    return page[opening.start() : page.index(f"</{opening[1]}>", opening.end())]


def text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def part(page, id):
    return text(element(page, f'id="{id}"'))


def figures(page, chart):
    return json.loads(re.search(rf"data-chart=\"{chart}\" data-figures='([^']*)'", page)[1])


def visit(store, path, **params):
    response = store.client.get(path, params=params or None)
    assert response.status_code == 200, response.text
    return response.text


def table(store, path, **params):
    return list(csv.DictReader(io.StringIO(visit(store, path, **params).removeprefix("\ufeff"), newline="")))


def new_token(store, scope):
    with store.database.write() as connection:
        return tokens.create(connection, MARKUP, scope, 100)


class Given:
    """A tuner that reports these very trials."""

    def __init__(self, trials, source="// source"):
        self.trials, self.source = trials, source

    def run(self, task, on_trials, cancelled, on_neighbours):
        on_neighbours(task.neighbours)
        on_trials(self.trials)
        best = min((t for t in self.trials if t.latency_us), key=lambda t: t.latency_us, default=None)
        winner = best and Winner(best.config, 1, best.latency_us, 64, 0, self.source, b"library")
        return Result(winner, True, "converged", 10.0, {"compiling": 7.5, "measuring": 2.5})


def trial(elapsed_s, latency_us, origin="model", family="tiled", status="ok", message=""):
    config = Config.of(family, {"tile": int(8 * elapsed_s)})
    return Trial(config, 1, origin, status, latency_us, elapsed_s, message=message)


def populate(store):
    """Gives the path of every page. Wherever somebody's text can stand, `MARKUP` does."""
    store.add_worker(GPU)
    store.tune(matmul(), COLD, 20.0, history=False)
    trials = [trial(1, 90.0, "seed", MARKUP), trial(2, 120.0), trial(3, None, status="crash", message=MARKUP)]
    job = store.run(store.submit(matmul(), force=True), Given(trials, MARKUP))
    failed = store.run(store.submit(matmul(k=8)), Given([trial(1, None, status="compile_error", message=MARKUP)]))
    store.run(store.submit(matmul(k=96)), Scripted(WARM))
    layers = [{"workload": matmul(), "count": 2}, {"workload": matmul(k=512)}]
    model = store.client.post("/v1/models", json={"name": MARKUP, "layers": layers}).json()
    words = dict.fromkeys(("kernel", "version", "device"), MARKUP)
    study = store.open_study(**words, shape={MARKUP: MARKUP}, space={MARKUP: [MARKUP, 2]})
    failure = {"config": {MARKUP: 2}, "status": "wrong", "message": MARKUP}
    store.tell(study, [{"config": {MARKUP: MARKUP}, "latency_us": 5}, failure])
    return {
        **{name: f"/{name}" for name in ("jobs", "schedules", "models", "studies", "workers")},
        "study": f"/studies/{study['id']}",
        "savings": "/",
        "form": "/jobs/new",
        "job": f"/jobs/{job['id']}",
        "failed job": f"/jobs/{failed['id']}",
        "schedule": f"/schedules/{job['best']['schedule_id']}",
        "model": f"/models/{model['id']}",
    }
