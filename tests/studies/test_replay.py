"""Studies replayed on the recorded timings of a Triton matmul. Each stops by itself."""

import pytest

from benchmarks.studies import replay
from tuner.studies.knobs import Knobs
from tuner.studies.space import KnobSpace, Subject


@pytest.fixture(scope="module")
def without_history():
    return [replay.study(shape, []) for shape in replay.load()]


def test_without_history_a_study_comes_within_3_percent_in_60_trials(without_history):
    score = replay.score(without_history)
    assert score.mean_slowdown <= 1.03 and score.mean_trials <= 60


def test_with_the_other_shapes_studies_it_comes_within_2_percent_in_12_trials(without_history):
    score = replay.score(replay.leave_each_out(without_history))
    assert score.mean_slowdown <= 1.02 and score.worst_slowdown <= 1.15 and score.mean_trials <= 12


@pytest.mark.parametrize(("past", "present"), [(8, 64), (128, 16)])
@pytest.mark.parametrize("count", [1, 8])
def test_a_study_leaves_the_tile_that_its_only_neighbour_favours(past, present, count):
    listed = [{"tile": t, "unroll": u, "order": o} for t in (3, 8, 16, 32, 64, 128) for u in (1, 2, 4, 8) for o in "CF"]
    knobs = Knobs.of_configs(listed)

    def shape(size):
        times = {knobs.closest(s)[0]: 10 + abs(s["tile"] - size) + s["unroll"] * (s["order"] == "F") for s in listed}
        return replay.Shape(KnobSpace(knobs, Subject("1", "cpu", {"n": 8 * size})), times)

    assert replay.study(shape(present), [replay.study(shape(past), [], count)], count).slowdown == 1
