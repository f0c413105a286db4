"""The search, replayed on real H100 timings. The clock is simulated, so every figure here repeats exactly."""

import dataclasses
import math

import numpy as np
import pytest

from benchmarks.search import inputs
from benchmarks.search.ablation import Arm
from benchmarks.search.replayed import History, gather, misleading, run_job
from benchmarks.search.scoring import arrivals, endings
from benchmarks.search.variants import Blind
from tuner.execution.replay import Conditions, TableSpace, replay
from tuner.kernels.space import KernelSpace
from tuner.learning import cost_model, starter
from tuner.learning.tables import read_tables, write_tables
from tuner.records import Budget
from tuner.search.loop import Search
from tuner.search.seeds import choose_seeds
from tuner.search.stopping import expected_gain
from tuner.task import Task

EXACT = Conditions(charge_choosing=False)
STRATEGIES = ["xgboost", "genetic"]


@pytest.fixture(scope="module")
def tables():
    return {table.workload: table for table in read_tables(inputs.TABLES)}


@pytest.fixture(scope="module")
def held_out(tables):
    return [TableSpace(tables[workload]) for workload in inputs.held_out()]


@pytest.fixture(scope="module")
def history(tables):
    return gather([TableSpace(tables[workload]) for workload in inputs.past()], EXACT)


def bests(spaces):
    return {space.workload.label: space.table.best_us for space in spaces}


def arrival_s(spaces, history, strategy, *kind):
    return arrivals(Arm(strategy, history, *kind).run(spaces, range(1), EXACT), bests(spaces)).median_s


def finish(space, **fields):
    search = replay(Task(space.workload, **fields), space, cost_model.CostModel(KernelSpace.of), EXACT)
    return search, [trial for batch in search.run() for trial in batch]


def test_the_tables_still_describe_the_families(held_out):
    for space in held_out:
        assert len(space.sample()) > 0.9 * len(space.table.rows), "record the tables again: benchmarks.search.tables"


@pytest.mark.parametrize(("strategy", "target"), [("xgboost", 9), ("genetic", 4.6)])
def test_history_pays_against_a_control_that_is_well_ahead_of_random(held_out, history, strategy, target):
    nothing = History.of([])
    control_s = arrival_s(held_out, nothing, strategy)
    assert control_s > target * arrival_s(held_out, history, strategy)
    assert control_s > 1.25 * arrival_s(held_out, history._replace(binaries=frozenset()), strategy)
    assert arrival_s(held_out, nothing, strategy, Blind) > 1.5 * control_s


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_seeded_search_stops_by_itself_close_to_the_best(held_out, history, strategy):
    ends = endings(Arm(strategy, history, Search).run(held_out, range(1), EXACT), bests(held_out))
    assert ends.slowdown < 1.015 and ends.worst < 1.05 and ends.trials < Budget().max_trials / 4


def test_seeds_that_agree_end_a_search_sooner_unless_a_family_is_unknown_to_them(held_out, history, monkeypatch):
    space = held_out[1]

    def trials(records):
        task = Task(space.workload, neighbours=tuple(records.nearest(space.workload, space.device)))
        search = replay(task, space, history.cost_model, EXACT._replace(cached=history.binaries))
        return [trial for batch in search.run() for trial in batch]

    older = [
        dataclasses.replace(near, trials=tuple(trial for trial in near.trials if trial.config.family != "winograd"))
        for near in history.records.records
    ]
    assert "winograd" in {trial.config.family for trial in trials(starter.Starter(older))}
    agreed = trials(history.records)
    monkeypatch.setattr("tuner.search.stopping.AGREEING_SEEDS", 99)
    assert len(agreed) < len(trials(history.records))


def test_weaker_seeds_are_added_if_only_they_have_binaries(held_out, history):
    space = held_out[0]
    neighbours = history.records.nearest(space.workload, space.device)
    best = choose_seeds(space, neighbours, None)
    widened = choose_seeds(space, neighbours, None, lambda config: config not in best)
    assert list(widened)[: len(best)] == list(best) and len(widened) == len(best) + 8
    assert choose_seeds(space, neighbours, None, lambda _: True) == best


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_misleading_history_costs_time_and_not_quality(held_out, history, strategy):
    spaces, runs = held_out[2::2], {}
    for space in spaces:
        wrong = misleading(history, space, space.table.as_neighbour().trials[0].config)
        runs[space.workload.label] = [run_job(space, wrong, strategy, 0, EXACT, Search)]
    assert endings(runs, bests(spaces)).slowdown < 1.03


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_seed_fixes_the_search_and_the_budget_is_met_exactly(held_out, strategy):
    (search, first), (_, again), (_, other) = (
        finish(held_out[3], strategy=strategy, budget=Budget(max_trials=41), seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert search.stop_reason == "max_trials" and len({trial.config for trial in first}) == len(first) == 41


def test_a_binary_that_fails_is_not_tried_for_each_of_its_configs(held_out):
    table = held_out[3].table
    for status, most in (("compile_error", 1), ("crash", 10)):  # with those that were queued
        broken = {
            config: row._replace(status=status, latency_us=None, binary="one") if config.family == "mma" else row
            for config, row in table.rows.items()
        }
        search, trials = finish(TableSpace(table._replace(rows=broken)), strategy="genetic", budget=Budget(60))
        assert 0 < sum(trial.status == status for trial in trials) <= most
        assert search.progress.leaders


def test_a_matmul_seeds_a_convolution_with_valid_configs(held_out, history):
    space = held_out[4]
    matmuls = [
        near for near in history.records.nearest(space.workload, space.device, 99) if near.workload.op == "matmul"
    ]
    seeds = choose_seeds(space, matmuls, None)
    assert len(seeds) > 8 and all(seed in space for seed in seeds)
    assert len({near.workload for near in seeds.values()}) > 1


def test_the_cost_model_is_updated_for_new_records_and_kept_for_old_ones(tables):
    first, second, third = (starter.digest(table).as_neighbour() for table in list(tables.values())[3:6])
    learner = cost_model.CostModel(KernelSpace.of)
    model = learner.informed_by([first, second])
    assert learner.informed_by([second]) is model
    updated = learner.informed_by([third])
    space = TableSpace(tables[third.workload])
    rows, truth = space.features([trial.config for trial in third.trials]), cost_model.slowdowns(third.trials)
    before, after = (np.abs(cost_model.predict(each, rows) - truth)[:64].mean() for each in (model, updated))
    assert after < before and model.num_boosted_rounds() < updated.num_boosted_rounds()


def test_a_model_that_has_been_wrong_is_doubted():
    untried, found = np.full(50, 0.15), np.linspace(0, 0.4, 20)
    assert expected_gain(untried, found, found) < 0.001 < 0.05 < expected_gain(untried, found[::-1], found)


def test_tables_survive_a_file_and_can_be_appended_to(tables, tmp_path):
    first, second = list(tables.values())[3:5]
    config, row = next(iter(second.rows.items()))
    second = second._replace(rows={**second.rows, config: row._replace(status="wrong", latency_us=None)})
    write_tables(tmp_path / "t.xz", [first])
    write_tables(tmp_path / "t.xz", [second], append=True)
    assert read_tables(tmp_path / "t.xz") == [first, second]


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_the_starter_history_is_small_lacks_the_held_out_workloads_and_is_current(kind):
    records = starter.Starter.packaged(kind).records
    assert starter.PATHS[kind].stat().st_size < 2**20
    assert {record.device.kind for record in records} == {kind}
    assert not {record.workload for record in records} & inputs.every_held_out()
    assert all(record.trials[0].config in KernelSpace.of(record) for record in records if kind == "cpu")


def test_the_starter_history_seeds_other_gpus_and_no_cpu(held_out):
    packaged, space = starter.Starter.packaged("cuda"), held_out[0]
    older = dataclasses.replace(space.device, arch="sm_80")
    here, there = (packaged.nearest(space.workload, device)[0].distance for device in (space.device, older))
    assert 0 < here < there < math.inf
    assert not packaged.nearest(space.workload, dataclasses.replace(space.device, kind="cpu"))


def test_the_cost_model_forgets_its_oldest_later_records_and_never_its_first(tables, monkeypatch):
    monkeypatch.setattr(cost_model, "_MOST_LATER_WORKLOADS", 1)
    *first, older, newer = (starter.digest(table).as_neighbour() for table in list(tables.values())[:5])
    learner = cost_model.CostModel(KernelSpace.of)
    *_, model = (learner.informed_by(records) for records in (first, [older], [newer]))
    assert learner.informed_by([*first, newer]) is model
    assert learner.informed_by([older]) is not model
