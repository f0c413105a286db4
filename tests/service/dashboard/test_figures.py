"""The pages' figures, against the API's and against cases worked out by hand."""

import itertools
import random
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.harness.processes import ROOT
from benchmarks.service.store import fill, shapes
from history_db import tables
from history_db.jobs import trial_summary
from history_db.savings import savings_views
from history_db.search import outside
from service.http.dashboard import formats
from service.settings import Settings
from tests.fixtures import GPU, Scripted, Store, matmul
from tests.ranges import scripted
from tests.service.dashboard.reading import COLD, WARM, Given, element, figures, part, populate, text, trial, visit
from tuner.execution.measuring.messages import Spoiled
from tuner.ops import parse_workload

KINDS = ("measured", "estimated", "reused")


def save_of_each_kind(store):
    store.tune(matmul(), COLD, 20.0, history=False)
    store.tune(matmul(), WARM, 3.0, force=True)  # measured: 10 - 1.5
    store.tune(matmul(k=96), [(2.5, 100.0)], 4.0, strategy="genetic")  # estimated: 10 - 2.5
    store.tune({"op": "softmax", "rows": 8, "cols": 8}, [(5.0, 1.0)])  # cold, so unknown
    for _ in range(3):
        store.submit(matmul(k=96))  # reused: 4 each


def test_the_front_page_keeps_the_savings_apart_and_agrees_with_the_api(store):
    save_of_each_kind(store)
    page, api = visit(store, "/"), store.get("/v1/savings")

    assert [api[kind]["saved_s"] for kind in KINDS] == [8.5, 7.5, 12.0]
    assert part(page, "measured").startswith("Measured 8.50 s 1 job: 1.50 s with history, 10.0 s without")
    assert part(page, "estimated").startswith("Estimated 7.50 s 1 job: 2.50 s with history, 10.0 s without")
    assert part(page, "reused").startswith("Reused 12.0 s 3 jobs")
    assert part(page, "seeded").startswith("Seeded 67% 2 of 3 searches")
    assert text(element(page, 'data-key="matmul"')) == "matmul 8.50 s 1 job 7.50 s 1 job 12.0 s 3 jobs – 2 100% 7.00 s"
    assert text(element(page, 'data-key="softmax"')) == "softmax – – – 1 job 1 0% 5.00 s"
    assert [saved_s for _, saved_s in figures(page, "saved")["lines"]["measured"]] == [0.0, 8.5]
    assert [figures(page, "saved")["lines"][kind][-1][1] for kind in KINDS] == [8.5, 7.5, 12.0]
    searches = {name: [(p["nth"], p["seconds"]) for p in s["points"]] for name, s in figures(page, "learning").items()}
    assert searches == {"cold": [(1, 20.0), (4, 5.0)], "seeded": [(2, 3.0), (3, 4.0)]}


@pytest.mark.parametrize("chosen", [{}, {"op": "matmul"}, {"strategy": "genetic"}, {"device": GPU.id}])
def test_each_breakdown_is_the_apis_under_the_same_filters(sqlite_store, chosen):
    save_of_each_kind(sqlite_store)
    sqlite_store.add_worker(GPU)
    sqlite_store.tune(matmul(), COLD, history=False)
    sqlite_store.tune(matmul(), [(14.0, 100.0)], force=True)

    with sqlite_store.database.read() as connection:
        found = savings_views.breakdown(connection, savings_views.Selection(**chosen))
    page = visit(sqlite_store, "/", **chosen)

    for cut in savings_views.CUTS:
        api = sqlite_store.get("/v1/savings", group_by=cut, **chosen)
        assert [{**group.model_dump(), "key": key} for key, group in sorted(found.cuts[cut].items())] == api["groups"]
    for kind in KINDS:
        shown = text(formats.duration(api[kind]["saved_s"] if api[kind]["jobs"] else None))
        assert part(page, kind).startswith(f"{kind.capitalize()} {shown} {api[kind]['jobs']} job")


def test_a_period_leaves_out_older_savings_and_a_loss_is_shown_as_one(sqlite_store):
    save_of_each_kind(sqlite_store)
    with sqlite_store.database.write() as connection:
        connection.execute(tables.jobs.update().values(finished_at=tables.jobs.c.finished_at - 2 * 86400))
    sqlite_store.tune(matmul(), [(14.0, 100.0)], force=True)

    assert part(visit(sqlite_store, "/", last="day"), "measured").startswith("Measured \N{MINUS SIGN}4.00 s 1 job")
    assert part(visit(sqlite_store, "/", last="week", op=""), "measured").startswith("Measured 4.50 s 2 jobs")


def test_a_long_history_is_sampled_but_a_small_selection_of_it_is_whole(store):
    draw = random.Random(0)
    fill(store.service, list(itertools.islice(shapes(draw), 1000)), [1] * 1000, draw)  # evenly over 90 days

    whole, recent = (figures(visit(store, "/", last=last), "learning")["seeded"] for last in ("", "day"))

    assert [point["nth"] for point in whole["points"][:99]] == list(range(1, 100))
    assert len(whole["points"]) < 250
    assert {seconds for _, seconds in whole["trend"]} == {3.0}
    assert [point["nth"] for point in recent["points"]] == list(range(989, 1001))


def test_an_imported_history_has_its_pages_and_says_what_it_lacks(sqlite_store, tmp_path):
    paths = populate(sqlite_store)
    other = Store(Settings(home=tmp_path / "other", database_url=None))
    other.client.post("/v1/import", content=sqlite_store.client.get("/v1/export").content).raise_for_status()
    with other.database.write() as connection:
        outside.add(connection, outside.Logged(parse_workload(matmul()), "metaschedule", "A100", 250.0, ()))

    pages = {name: visit(other, path) for name, path in paths.items() if name != "model"}
    other.database.close()

    assert "no library yet" in pages["schedule"]
    assert "Download" not in pages["schedule"]
    assert part(pages["schedule"], "logged").endswith("metaschedule on A100 250 µs")
    assert figures(pages["job"], "progress")["job"]["curve"] == [[1.0, 90.0]]
    assert "known only from an import" in pages["workers"]


def test_a_job_shows_its_seeds_its_control_its_time_and_its_failures(store):
    store.tune(matmul(k=128))
    control = store.tune(matmul(), COLD, 20.0, history=False)
    trials = [
        trial(1.0, 110.0, "seed"),
        trial(2.0, None, status="wrong", message="off by 3"),
        trial(3.0, 101.0, family="direct"),
        trial(4.0, None, status="crash", message="signal 11"),
        trial(5.0, None, status="crash", message="signal 11"),
    ]
    job = store.run(store.submit(matmul(), force=True), Given(trials))
    page = visit(store, f"/jobs/{job['id']}")
    chart = figures(page, "progress")

    assert part(page, "saving") == (
        "Time saved measured 7.00 s It reached 105 µs in 3.00 s; its control took 10.0 s. "
        "Whole searches: 10.0 s with history, 20.0 s without."
    )
    assert chart["job"]["curve"] == job["curve"] == [[1.0, 110.0], [3.0, 101.0]]
    assert chart["twin"]["curve"] == control["curve"]
    assert [(dot["latency_us"], dot["seed"]) for dot in chart["trials"]] == [(110.0, True), (101.0, False)]
    assert len(job["seeds"]) == 2
    assert part(page, "seeds").endswith(" ".join(f"{s['label']} {formats.number(s['distance'])}" for s in job["seeds"]))
    assert part(page, "phases").endswith("compiling 7.50 s 75% measuring 2.50 s 25%")
    assert part(page, "failures").endswith("crash 2 trials 2× signal 11 wrong 1 trial 1× off by 3")
    assert "Kernel family Trials Fastest direct 1 101 µs tiled 4 110 µs" in text(page)
    assert figures(visit(store, f"/jobs/{control['id']}"), "progress")["twin"]["curve"] == job["curve"]


def test_a_job_whose_trials_were_all_disturbed_says_so_and_shows_no_best_among_them(store):
    job = store.tune(matmul(), [(1.0, Spoiled(416.0)), (2.0, Spoiled(500.0))])
    page = text(visit(store, f"/jobs/{job['id']}"))
    assert "Something else was using the device during every trial" in page
    assert "scripted 2 416" not in page


def test_a_long_job_is_thinned_out_but_its_curve_is_whole(store):
    points = [(number / 10, 100.0 + number % 7 - (50 if number == 2999 else 0)) for number in range(1, 3001)]
    job = store.tune(matmul(), points)

    chart = figures(visit(store, f"/jobs/{job['id']}"), "progress")
    with store.database.read() as connection:
        while_running = trial_summary.curve(connection, job["id"])

    assert 500 < len(chart["trials"]) <= 1000
    assert chart["job"]["curve"] == [list(point) for point in while_running] == [[0.1, 101], [0.7, 100], [299.9, 53]]


def test_a_schedule_is_set_against_the_ceiling_that_binds_it(sqlite_store):
    sqlite_store.add_worker(GPU)
    # 2 × 10^9 FLOP in 50 µs is 40 of 60 TFLOP/s. 6 × 10^6 bytes in 4 µs is 1,500 of 3,000 GB/s.
    first = sqlite_store.tune(matmul(1000, 1000, 1000), [(1.0, 80.0)])
    product = sqlite_store.tune(matmul(1000, 1000, 1000), [(1.0, 50.0)], force=True)
    softmax = {"op": "softmax", "rows": 750, "cols": 1000}
    sqlite_store.tune(softmax, [(1.0, 4.0)])
    sqlite_store.tune(softmax, [(1.0, 400.0)], device="cpu")

    listed = text(visit(sqlite_store, "/schedules"))
    page = visit(sqlite_store, f"/schedules/{product['best']['schedule_id']}")

    assert "50.0 µs 40.0 TFLOP/s 67%" in listed
    assert "4.00 µs 1,500 GB/s 50%" in listed
    assert "400 µs 15.0 GB/s –" in listed  # a CPU's bandwidth is not known
    assert "80.0 µs" not in listed
    assert part(page, "roofline") == "Of the roofline 67% Arithmetic allows 33.3 µs"
    assert part(page, "traffic") == "Memory 240 GB/s 8.0% of the nominal 3,000 GB/s"
    assert "replaced 80.0 µs" in part(page, "winners")
    assert first["best"]["schedule_id"] in element(page, 'id="winners"')
    assert "matmul" not in text(element(visit(sqlite_store, "/schedules", search="750x1000"), 'class="card"'))


def test_a_schedule_that_is_not_served_leads_to_the_one_that_is(sqlite_store):
    slow, fast = (sqlite_store.tune(matmul(), [(1.0, us)], force=True)["best"]["schedule_id"] for us in (20.0, 10.0))
    assert fast in element(visit(sqlite_store, f"/schedules/{slow}"), 'id="served"')
    assert 'id="served"' not in visit(sqlite_store, f"/schedules/{fast}")

    sqlite_store.client.post(f"/v1/schedules/{slow}/pin").raise_for_status()

    assert part(visit(sqlite_store, f"/schedules/{fast}"), "served").endswith("which is pinned and takes 20.0 µs.")


def test_a_ranges_points_count_all_their_jobs(sqlite_store):
    class OutOfTrials(Given):
        def run(self, *arguments):
            return replace(super().run(*arguments), stop_reason="max_trials")

    job = sqlite_store.submit(scripted.RANGE, budget={"max_seconds": 1000})
    sqlite_store.run(scripted.open_points(sqlite_store)[0], OutOfTrials([trial(1.0, 10.0)]))
    job = scripted.finish(sqlite_store, job)

    points = part(visit(sqlite_store, f"/jobs/{job['id']}"), "points")

    assert "3 in 2 jobs" in points
    assert sum(map(int, re.findall(r"succeeded (\d+)", points))) == job["trials"]


def test_a_pruned_job_and_a_pruned_study_say_what_is_left(sqlite_store):
    trials = [trial(1.0, 30.0), trial(2.0, 20.0), trial(3.0, 10.0), trial(4.0, None, status="crash")]
    job = sqlite_store.run(sqlite_store.submit(matmul()), Given(trials))
    study = sqlite_store.study(lambda config: config["tile"], space={"tile": [1, 2, 3, 4]})
    paths = f"/jobs/{job['id']}", f"/studies/{study['id']}"
    assert not any('id="pruned"' in visit(sqlite_store, path) for path in paths)

    sqlite_store.client.post("/v1/prune", json={"older_than_days": 0, "keep_trials": 2}).raise_for_status()
    job_page, study_page = (visit(sqlite_store, path) for path in paths)

    assert part(job_page, "pruned") == "This job was pruned, which left 2 of its 4 trials."
    assert "None failed" not in job_page
    assert part(study_page, "pruned") == "This study was pruned, which left 2 of its 4 trials."
    assert part(study_page, "tried").endswith("Stopped: every config was tried")


def test_a_models_layers_are_ranked_by_their_share_of_its_time(sqlite_store):
    sqlite_store.tune(matmul(k=32), [(1.0, 25.0)])
    layers = [{"workload": matmul(k=32)}, {"workload": matmul(), "count": 5}]
    model = sqlite_store.client.post("/v1/models", json={"layers": layers}).json()
    assert part(visit(sqlite_store, f"/models/{model['id']}"), "tuned").startswith("Workloads with a kernel 1 of 2")

    sqlite_store.run(model["layers"][1]["job"], Scripted([(1.0, 15.0)]))
    page = visit(sqlite_store, f"/models/{model['id']}")

    assert sqlite_store.get(f"/v1/models/{model['id']}")["latency_us"] == 100.0
    assert part(page, "latency").startswith("Sum over its layers 100 µs")
    shown = part(page, "layers")
    assert shown.index("64×64×64 NN float32 75% 5 15.0 µs") < shown.index("64×64×32 NN float32 25% 1 25.0 µs")


def test_the_queue_is_in_the_order_of_service_and_workers_show_how_busy_they_are(store):
    store.add_worker(GPU, timeout_s=-1)
    store.submit(matmul(k=1), device="cpu"), store.submit(matmul(k=2), device="cpu", priority=5)
    store.submit(matmul(k=3), device="cpu")
    with store.database.write() as connection:
        connection.execute(tables.workers.update().values(busy_share=0.83))

    queue, workers = part(visit(store, "/jobs"), "queue"), visit(store, "/workers")

    assert queue.index("64×64×2") < queue.index("64×64×1") < queue.index("64×64×3")
    assert "Test CPU #0 83% 0 of 1 idle" in part(workers, "workers")
    assert "lost Test GPU" in part(workers, "ended")
    assert "3 queued" in text(workers)


def test_a_list_goes_on_to_older_pages_under_the_same_filter(sqlite_store):
    for k in range(1, 53):
        sqlite_store.submit(matmul(k=k))
    older = sqlite_store.get("/v1/jobs", limit=50)["next"]

    assert f'href="/jobs?op=matmul&amp;cursor={older}"' in visit(sqlite_store, "/jobs", op="matmul")
    assert part(visit(sqlite_store, "/jobs", op="matmul", cursor=older), "jobs").count("matmul") == 2


def test_an_empty_store_says_what_to_do_first(sqlite_store):
    assert "A worker is ready" in visit(sqlite_store, "/")
    with sqlite_store.database.write() as connection:
        connection.execute(tables.workers.delete())

    page = text(visit(sqlite_store, "/"))

    assert page.index("warmtune worker") < page.index("curl http://localhost/v1/jobs")
    for path, advice in [("/jobs", "Submit"), ("/schedules", "submit a job"), ("/models", "warmtune model")]:
        assert advice in text(element(visit(sqlite_store, path), 'class="empty"'))


def test_the_service_runs_without_plotly_and_loads_no_templates_for_rest(tmp_path):
    program = f"""
import sys
sys.modules["plotly"] = None
from tests.fixtures import Settings, Store, matmul
store = Store(Settings(home={str(tmp_path)!r}, database_url=None))
store.add_worker()
job = store.tune(matmul())
assert "jinja2" not in sys.modules
assert 'data-plotly=""' in store.client.get("/jobs/" + job["id"]).text
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
