import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter.judging.estimators import Steps, weigh
from canter.judging.valuation import doubts_of
from tests import tabular


def weighed(episodes, gamma=1.0, apart=False):
    """Each episode is rows of (ratio, reward), or of (ratio, reward, q, v)."""

    def steps(episodes):
        rows = np.array(
            [(t, *row, 0, 0)[:5] for one in episodes for t, row in enumerate(one)], float
        )
        time, ratio, reward, q, v = rows.T
        return Steps(time.astype(int), reward, np.log(ratio), np.ones(len(rows)), q, v)

    parts = [[one] for one in episodes] if apart else [episodes]
    return weigh(lambda: map(steps, parts), max(map(len, episodes)), gamma)


def test_easyrls_hand_worked_case():
    """Its 2.1 for `wpdis` normalises the second step by the first episode alone."""
    found = weighed([[(2, 1), (1.5, 2)], [(0.5, 4)]], 0.5)
    expected = {"is": 4, "pdis": 3.5, "wis": 8 / 3.5, "step_mean": 1.45, "dr": 3.5}
    expected["wpdis"] = (2 * 1 + 0.5 * 4) / 2.5 + 0.5 * (3 * 2) / (3 + 0.5)
    assert {name: x.mean for name, x in found.estimates.items()} == pytest.approx(expected)
    assert found.effective_size == pytest.approx(3.5**2 / 9.25)
    assert found.estimates["wis"].interval == (-np.inf, np.inf)


NUMBER = st.floats(-5, 5).map(lambda x: round(x, 2))
STEP = st.tuples(st.sampled_from([0, 0.25, 1, 1.5, 4]), NUMBER, NUMBER, NUMBER)


@given(st.lists(st.lists(STEP, min_size=1, max_size=5), max_size=6), st.booleans())
def test_estimates_equal_their_definitions(episodes, apart):
    episodes, gamma = [*episodes, [(1, 1, 0, 0)] * 5], 0.9
    table = np.array([one + [(1, 0, 0, 0)] * (5 - len(one)) for one in episodes], float)
    (ratio, reward, q, v), discount = table.transpose(2, 0, 1), gamma ** np.arange(5)
    length = np.array([[len(one)] for one in episodes])
    weight, gain, going = ratio.cumprod(1), reward @ discount, np.arange(5) < length
    robust = np.zeros(len(episodes))
    for t in reversed(range(5)):
        robust = v[:, t] + ratio[:, t] * (reward[:, t] + gamma * robust - q[:, t])
    expected = {
        "is": (weight[:, -1] * gain).mean(),
        "pdis": ((weight * reward) @ discount).mean(),
        "wis": np.average(gain, weights=weight[:, -1]),
        "wpdis": np.average(reward, 0, weight) @ discount,
        "step_mean": ((reward * weight / weight.mean(0, where=going) / length) @ discount).mean(),
        "dr": robust.mean(),
    }
    found = weighed(episodes, gamma, apart).estimates
    assert {name: x.mean for name, x in found.items()} == pytest.approx(expected, abs=1e-9)
    assert all(x.low <= x.mean <= x.high for x in found.values())


def test_weights_beyond_any_float_leave_the_weighted_estimates_finite():
    found = weighed([[(2, reward)] * 2000 for reward in (1, 2, 3)])
    assert found.effective_size == pytest.approx(3)
    for name in ("wis", "wpdis"):
        assert found.estimates[name].mean == pytest.approx(4000)
    declined, _ = doubts_of(found)
    assert declined.keys() == {"is", "pdis", "dr"} and "10^602" in declined["is"]


def test_weights_that_collapse_or_miss_a_part_are_not_believed():
    lopsided = weighed([[(100, 1)]] + [[(0.01, 0)]] * 99)
    assert "collapsed onto 1.0 of 100" in doubts_of(lopsided)[0]["wis"]
    partial = weighed([[(1, 1)], [(0, 0)]] * 200)
    assert "but average 0.5" in doubts_of(partial)[0]["wis"]
    assert doubts_of(weighed([[(2, 1)], [(0, 0)]] * 200)) == ({}, [])


def test_intervals_cover_the_truth():
    """With rough guesses for `dr`. benchmarks/offline.py repeats this with fitted ones."""
    up, horizon, held = [0.9, 0.8, 0.8, 0.7, 0.5], 8, []
    chances, truth = tabular.chances(up), tabular.exact(up, horizon)
    for seed in range(200):
        log = tabular.play(0.6, 300, horizon, seed)
        order = np.lexsort((log["step"], log["episode"]))
        time, state, action, reward, logged = (
            log[name][order] for name in ("step", "obs", "action", "reward", "action_prob")
        )
        q = tabular.REWARD[state] + 0.3 * (horizon - time)[:, None]
        guesses = q[np.arange(len(q)), action], (q * chances[state]).sum(1)
        steps = Steps(time, reward, np.log(chances[state, action] / logged), 1 + 0 * time, *guesses)
        found = weigh(lambda steps=steps: iter([steps]), horizon, 1.0).estimates
        held.append([x.low <= truth <= x.high for n, x in found.items() if n != "step_mean"])
    assert (np.mean(held, 0) >= 0.9).all()
