"""Studies replayed on the recorded timings of a Triton matmul. Each stops by itself."""

import pytest

from benchmarks.studies import replay


@pytest.fixture(scope="module")
def without_history():
    return [replay.study(shape, []) for shape in replay.load()]


def test_without_history_a_study_comes_within_3_percent_in_60_trials(without_history):
    score = replay.score(without_history)
    assert score.mean_slowdown <= 1.03 and score.mean_trials <= 60


def test_with_the_other_shapes_studies_it_comes_within_2_percent_in_12_trials(without_history):
    score = replay.score(replay.leave_each_out(without_history))
    assert score.mean_slowdown <= 1.02 and score.worst_slowdown <= 1.15 and score.mean_trials <= 12
