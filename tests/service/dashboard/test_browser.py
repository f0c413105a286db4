"""The dashboard in Chromium. Every test also fails on a console error or a request to another host."""

import subprocess
import sys
from dataclasses import replace

from benchmarks.harness.processes import Command, environment
from history_db import tokens
from service.http.dashboard import formats
from service.http.dashboard.parameters import OPS
from tests.fixtures import CPU, Scripted, matmul
from tests.ranges import scripted
from tests.service.dashboard.reading import MARKUP, WARM, new_token, populate
from tuner.execution.measuring.messages import Spoiled

X_RANGE = "document.querySelector('.chart').layout.xaxis.range"


def see(page, selector, text=None):
    page.locator(selector, has_text=text).first.wait_for()


def drawn(page):
    for chart in page.locator(".chart").all():
        chart.locator(".legend").wait_for()


def forgive(complaints, expected):
    complaints[:] = [complaint for complaint in complaints if expected not in complaint]


def test_submit_a_job_watch_it_finish_use_its_schedule_and_see_the_savings_change(page, tmp_path):
    settings = {"home": tmp_path / "home", "log_level": "warning", "starter_history": False}
    with Command("serve", "--port", "0", "--device", "cpu", settings=settings) as server, server.client() as client:
        front = page.context.new_page()
        front.goto(server.url)
        see(front, "h1", "Nothing has been tuned yet")
        page.goto(server.url)
        page.get_by_role("link", name="New job").click()
        # One thread does it all, so that a busy host can still time it.
        for name, value in {"m": "4", "n": "8", "k": "32", "max_trials": "2", "epilogue": "bias"}.items():
            page.fill(f"#{name}", value)
        page.check("#constant_weights")
        page.check("#compare")
        page.get_by_role("button", name="Submit job").click()
        see(page, "#status")
        for watched in (page, front):
            watched.evaluate("window.loadedOnce = true")

        see(page, "#status", "succeeded")
        see(page, "#saving .kind", "measured")
        see(page, ".legend", "control")
        job = client.get(f"/v1{page.url.removeprefix(server.url)}").json()
        assert page.inner_text("#latency .value") == formats.latency(job["best"]["latency_us"])
        saved = formats.duration(client.get("/v1/savings").json()["measured"]["saved_s"])
        see(front, "#measured", "1 job")
        assert front.inner_text("#measured .value") == page.inner_text("#saving .value") == saved
        drawn(front)
        assert page.evaluate("window.loadedOnce") and front.evaluate("window.loadedOnce")
        front.close()

        page.get_by_role("link", name="Open schedule").click()
        see(page, "#config", job["best"]["config"]["family"])
        # The client's snippet is on the current winner's page, and the control may have beaten the job.
        (current,) = client.get("/v1/schedules").json()["items"]
        page.goto(f"{server.url}/schedules/{current['id']}")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download library").click()
        download.value.save_as(tmp_path / download.value.suggested_filename)
        with_tvm, with_client = page.locator("#with-tvm pre").last.inner_text(), page.inner_text("#with-client pre")
        page.close()
        check = "assert (np.from_dlpack(out) == 32 + 1).all()"
        for program in (with_tvm, with_client):
            command = [sys.executable, "-c", f"{program}\n{check}"]
            subprocess.run(command, cwd=tmp_path, env=environment(settings), check=True)


def test_a_running_job_draws_its_trials_keeps_its_zoom_and_can_be_cancelled(site, page):
    job = site.store.submit(matmul())
    page.goto(f"{site.url}/jobs/{job['id']}")
    see(page, ".empty", "Waiting in the queue")
    problems, zoomed = [], []

    def watch():
        try:
            see(page, "#latency", "Fastest so far 102 µs")
            drawn(page)
            assert page.locator(".scatterlayer .point").count() == 2
            plot = page.locator(".nsewdrag")
            plot.drag_to(plot, source_position={"x": 50, "y": 50}, target_position={"x": 200, "y": 150}, force=True)
            page.wait_for_function("() => !document.querySelector('.chart').layout.xaxis.autorange")
            zoomed.extend(page.evaluate(X_RANGE))
        except Exception as error:  # or the worker would take it for the tuner's
            problems.append(error)

    site.store.run(job, Scripted(WARM, 3.0, during=watch))
    see(page, "#status", "succeeded")
    page.wait_for_function("() => document.querySelector('.chart').data.some(({ x }) => x.at(-1) === 3)")
    assert problems == []
    assert page.evaluate(X_RANGE) == zoomed

    page.get_by_role("link", name="Tune again").click()
    page.get_by_role("button", name="Submit job").click()
    page.get_by_role("button", name="Cancel job").click()
    see(page, "#status", "cancelled")
    assert site.store.get("/v1/jobs", status="cancelled")["items"][0]["workload"] == job["workload"]


def test_every_page_fits_wide_and_narrow_and_markup_stays_text(site, page):
    for name, path in populate(site.store).items():
        page.set_viewport_size({"width": 1280, "height": 800})
        page.emulate_media(color_scheme="light")
        assert page.goto(site.url + path).ok
        drawn(page)
        if name in ("job", "failed job", "schedule", "schedules", "model", "models"):
            assert MARKUP in page.inner_text("main"), name
        if name == "job":
            page.locator(".scatterlayer .point").last.hover(force=True)
            see(page, ".hovertext", '<b id="injected">')
        for width, scheme in ((1280, "light"), (375, "dark")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        assert page.locator("#injected, main img").count() == 0, name


def test_the_form_shows_only_the_operators_fields_and_an_error_beside_one(site, page, complaints):
    page.goto(f"{site.url}/jobs/new")
    assert (page.is_visible("#m"), page.is_visible("#kernel")) == (True, False)
    page.get_by_text("conv2d", exact=True).click()
    page.fill("#groups", "7")
    page.get_by_role("button", name="Submit job").click()

    see(page, "#groups + .error", "7 does not divide in_channels (64)")
    see(page, "#groups:focus")
    assert (page.is_visible("#m"), page.input_value("#groups")) == (False, "7")
    forgive(complaints, "status of 422")


def test_a_page_says_when_it_is_stale_and_recovers(site, page, complaints):
    job = site.store.submit(matmul())
    page.goto(f"{site.url}/jobs/{job['id']}")
    site.stop()
    see(page, "#stale", "not answering")
    site.store.client.post(f"/v1/jobs/{job['id']}/cancel")
    site.start()

    see(page, "#status", "cancelled")
    page.locator("#stale").wait_for(state="hidden")
    forgive(complaints, "net::ERR_")


def test_with_tokens_a_visitor_signs_in_and_is_signed_out_when_the_token_is_revoked(site, page):
    job = site.store.submit(matmul())
    token = new_token(site.store, "submit")
    page.goto(f"{site.url}/jobs/{job['id']}")
    assert page.evaluate("getComputedStyle(document.body).margin") == "0px"  # the policy let its style through
    page.get_by_label("Access token").fill(token.token)
    page.get_by_role("button", name="Sign in").click()
    see(page, "h1", job["label"])
    assert page.evaluate("document.cookie") == ""

    with site.store.database.write() as connection:
        tokens.revoke(connection, token.id)

    see(page, "button", "Sign in")


def test_after_back_the_filters_shown_are_those_applied(site, page):
    job = site.store.tune(matmul())
    for path in ("/jobs", "/"):
        page.goto(site.url + path)
        page.select_option("[name=op]", "softmax")
        see(page, ".empty", "No job matches")
        assert page.url.endswith("?op=softmax")
        page.go_back()
        see(page, "td", job["label"])
        assert page.input_value("[name=op]") == ""


def test_focus_stays_while_jobs_arrive_and_while_arrow_keys_change_a_filter(site, page):
    first = site.store.submit(matmul())
    page.goto(f"{site.url}/jobs")
    page.evaluate("window.loadedOnce = true")
    page.focus("#jobs td a")
    later = site.store.submit(matmul(k=8))
    see(page, "#jobs td", later["label"])
    assert page.evaluate("document.activeElement.textContent") == first["label"]
    assert page.locator("#jobs td a").all_inner_texts() == [later["label"], first["label"]]

    page.focus("[name=status]")
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    see(page, ".empty", "No job matches")
    assert page.evaluate("[window.loadedOnce, document.activeElement.value]") == [True, "running"]
    assert page.get_by_role("link", name="CSV").get_attribute("href") == "/jobs.csv?status=running"


def test_tune_again_keeps_the_request_even_through_sign_in(site, page):
    search = {"strategy": "genetic", "budget": {"max_trials": 7, "max_seconds": 2.5}, "seed": 3, "priority": 4}
    job = site.store.tune(matmul(), **search)
    page.goto(f"{site.url}/jobs/{job['id']}")
    page.get_by_role("link", name="Tune again").click()
    page.fill("#k", "96")
    token = new_token(site.store, "submit")
    page.get_by_role("button", name="Submit job").click()
    page.get_by_label("Access token").fill(token.token)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("button", name="Submit job").click()
    see(page, "#status", "queued")

    again = site.store.client.get("/v1/jobs", headers={"Authorization": f"Bearer {token.token}"}).json()["items"][0]
    assert (again["workload"]["k"], {name: again[name] for name in search}) == (96, search)


def test_a_phone_shows_what_gives_a_row_its_meaning(site, page, complaints):
    paths = populate(site.store)
    page.set_viewport_size({"width": 360, "height": 640})
    for path, column in [(paths["model"], "Count"), ("/schedules", "Device")]:
        page.goto(site.url + path)
        box = page.get_by_role("columnheader", name=column).bounding_box()
        assert box["x"] + box["width"] <= 360

    page.goto(f"{site.url}/jobs/new")
    for name in "mnk":
        page.fill(f"#{name}", "1000000")
    page.get_by_role("button", name="Submit job").click()
    see(page, "#workload-error", "its tensors need")
    assert 0 <= page.locator("#workload-error").bounding_box()["y"] < 600
    forgive(complaints, "status of 422")


def test_the_form_shows_a_phone_the_same_fields_and_cuts_no_hint(site, page):
    cut_hints = """inputs => inputs.filter((input) => {
        input.value = input.placeholder;
        return input.scrollWidth > input.clientWidth;
    }).map((input) => input.name)"""
    page.goto(f"{site.url}/jobs/new")
    for op in OPS:
        page.locator(".segments").get_by_text(op, exact=True).click()
        labels = []
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            labels.append(page.locator(".field label:visible").all_inner_texts())
            assert page.locator(".field input:visible").evaluate_all(cut_hints) == [], (op, width)
        assert labels[0] == labels[1], op


def test_a_phone_has_one_row_of_tabs_marks_controls_and_keeps_copy_off_the_code(site, page):
    paths = populate(site.store)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{site.url}/jobs")
    assert len({tab.bounding_box()["y"] for tab in page.locator("nav a:visible").all()}) == 1
    assert page.locator("#jobs td.name").last.inner_text().endswith("control")

    page.goto(site.url + paths["schedule"])
    button, code = (page.locator(f"#source {name}").bounding_box() for name in ("button", "pre"))
    assert button["y"] + button["height"] <= code["y"]


def test_a_trial_on_a_busy_device_is_marked_and_explained(site, page):
    job = site.store.tune(matmul(), [(1.0, 100.0), (2.0, Spoiled(90.0))])
    page.goto(f"{site.url}/jobs/{job['id']}")
    drawn(page)
    traces = dict(page.evaluate("document.querySelector('.chart').data.map(({ name, y }) => [name, y])"))
    assert (traces["trial"], traces["device busy"]) == ([100], [90])
    see(page, "#fastest .footnote", "Something else was using the device")


def test_the_page_of_a_job_that_is_pruned_meanwhile_says_that_it_is_gone(site, page, complaints):
    job = site.store.submit(matmul())
    site.store.client.post(f"/v1/jobs/{job['id']}/cancel")
    page.clock.install()
    page.goto(f"{site.url}/jobs/{job['id']}")
    assert site.store.client.post("/v1/prune", json={"older_than_days": 0}).json()["jobs"] == 1

    page.clock.fast_forward(10_000)

    see(page, "h1", "Not Found")
    forgive(complaints, "status of 404")


def test_wanted_workloads_are_tuned_by_the_button_and_leave_the_list(site, page):
    for m in (1, 2, 2):
        site.store.lookup(matmul(m=m))
    page.goto(f"{site.url}/wanted")
    assert page.locator("td.name").all_inner_texts() == ["matmul 2×64×64 NN float32", "matmul 1×64×64 NN float32"]

    page.get_by_role("button", name="Tune them all").click()

    see(page, "td a", "submitted")
    for job in site.store.get("/v1/jobs")["items"]:
        site.store.run(job, Scripted(WARM))
    page.reload()
    see(page, ".empty", "Nothing is wanted")


def test_an_earlier_winner_is_pinned_and_unpinned(site, page):
    earlier, later = (site.store.tune(matmul(), [(1.0, us)], force=True)["best"]["schedule_id"] for us in (20.0, 10.0))
    page.goto(f"{site.url}/schedules/{earlier}")
    see(page, "#with-client", f'schedule="{earlier}"')
    page.get_by_role("button", name="Pin, and serve this instead").click()
    see(page, "#pinned")
    assert site.store.lookup(matmul()).json()["schedule"]["id"] == earlier
    page.get_by_role("button", name="Unpin").click()
    see(page, ".facts", "replaced")
    assert site.store.lookup(matmul()).json()["schedule"]["id"] == later


def test_retuning_and_pruning_are_shown_first_and_then_confirmed(site, page, complaints):
    earlier, _ = (site.store.tune(matmul(), [(1.0, us)], force=True)["best"]["schedule_id"] for us in (20.0, 10.0))
    site.store.add_worker(replace(CPU, toolchain="tvm 2"))
    page.goto(f"{site.url}/schedules")
    page.get_by_role("link", name="Retune or prune").click()
    page.get_by_role("button", name="Show what is stale").click()
    see(page, "#retune .notice", "Stale: 1 workload")
    assert site.store.get("/v1/jobs", status="queued")["items"] == []
    page.get_by_role("button", name="Retune them").click()
    see(page, "#retune td a", "matmul")

    for days, selector, text in (("-1", "#older_than_days + .error", "0"), ("0", "#prune .notice", "1 library")):
        page.fill("#older_than_days", days)
        page.get_by_role("button", name="Show what would go").click()
        see(page, selector, text)
    forgive(complaints, "422")
    assert site.store.get(f"/v1/schedules/{earlier}")["has_library"]
    page.get_by_role("button", name="Drop them").click()
    see(page, "#prune .notice", "Dropped")
    page.goto(f"{site.url}/schedules/{earlier}")
    see(page, "#pruned", "when it is asked for")
    page.get_by_role("button", name="Build its library again").click()
    see(page, "#pruned", "waits for a worker")
    see(page, "button:disabled", "Build its library again")


def test_a_range_draws_its_latency_against_size_and_leads_to_its_points(site, page):
    job = scripted.tune(site.store)
    page.set_viewport_size({"width": 375, "height": 800})
    for path in (f"/jobs/{job['id']}", f"/schedules/{job['best']['schedule_id']}"):
        page.goto(site.url + path)
        drawn(page)
        assert page.locator("#chart-sizes .point").count() == 1 + 4
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    see(page, "#pieces", "scripted")
