import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, trim_mean

from canter.analysis.statistics import interquartile_mean, probability_of_beating

SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=12)


@given(st.lists(SCORES, min_size=1, max_size=3))
def test_the_interquartile_mean_is_scipys(tasks):
    assert interquartile_mean(tasks).mean == pytest.approx(trim_mean(np.concatenate(tasks), 0.25))


@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=3))
def test_the_probability_of_improvement_is_mann_and_whitneys(tasks):
    expected = np.mean([mannwhitneyu(a, b).statistic / len(a) / len(b) for a, b in tasks])
    assert probability_of_beating(*zip(*tasks, strict=True)).mean == pytest.approx(expected)


def test_intervals_hold_the_truth_about_as_often_as_they_say():
    samples = np.random.default_rng(0).normal(size=(100, 2, 30))
    means = [interquartile_mean([x]) for x, _ in samples]
    chances = [probability_of_beating([x], [y]) for x, y in samples]
    assert 88 <= sum(found.low < 0 < found.high for found in means) <= 99
    assert 88 <= sum(found.low < 0.5 < found.high for found in chances) <= 99
    assert interquartile_mean([[1.0]]).interval == (-np.inf, np.inf)
