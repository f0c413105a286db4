"""How one budget is shared among a model's workloads."""

from tests.fixtures import GPU, matmul
from tuner.devices.roofline import floor_us
from tuner.models.budget import Standing, next_searches
from tuner.ops import parse_workload
from tuner.records import Budget

LEFT = Budget(1000, 100.0)
SHORT = Budget(5, 1.0)


def standing(size, count=1, **state):
    return Standing(parse_workload(matmul(size, size, size)), count, **state)


def measured(size, times_floor, count=1, cut_short_at=SHORT):
    latency_us = times_floor * floor_us(GPU, standing(size).workload)
    return standing(size, count, searches=1, latency_us=latency_us, cut_short_at=cut_short_at)


def test_one_workload_from_each_cluster_goes_first():
    sizes = [16, 20, 24, 128, 160, 192]
    started = next_searches([standing(size) for size in sizes], GPU, LEFT, lanes=2)
    small, large = sorted(sizes[position] for position, _ in started)
    assert small == 20 and large >= 128


def test_a_workload_that_runs_more_often_gets_more_and_none_gets_nothing():
    budgets = dict(next_searches([standing(256, 1), standing(256, 50)], GPU, LEFT, lanes=2))
    assert budgets[1].max_trials > 2 * budgets[0].max_trials > 200
    assert budgets[0].max_trials + budgets[1].max_trials < LEFT.max_trials


def test_every_workload_is_searched_even_when_nothing_is_left():
    assert next_searches([standing(64)], GPU, Budget(0, 0.0), lanes=1) == [(0, Budget(1, 1.0))]


def test_no_more_start_than_there_are_free_lanes():
    standings = [standing(64, searches=1, running=True), standing(128), standing(256)]
    assert [len(next_searches(standings, GPU, LEFT, lanes)) for lanes in (1, 2, 5)] == [0, 1, 2]


def test_what_is_left_goes_by_count_latency_and_headroom():
    near_roofline, far, far_and_frequent = measured(1024, 1.1), measured(1024, 2), measured(1024, 2, count=3)
    converged = measured(1024, 9, cut_short_at=None)
    searches = next_searches([near_roofline, far, far_and_frequent, converged], GPU, LEFT, lanes=4)
    assert [position for position, _ in searches] == [2, 1, 0]
    assert round(searches[0][1].max_trials / searches[1][1].max_trials) == 3
    assert searches[1][1].max_trials > 5 * searches[2][1].max_trials


def test_a_search_is_not_repeated_with_far_less_than_it_had():
    assert next_searches([measured(1024, 2, cut_short_at=Budget(50, 300.0))], GPU, LEFT, lanes=1) == []
