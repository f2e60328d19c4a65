import csv
from functools import partial
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.analysis.measures import Measures
from canter.analysis.sweep import points_of
from canter.options import Options
from canter.stopping import stop_reason
from tests.spy import train
from tests.tasks import Walk

SMALL = {"rollout": 8, "epochs": 1, "minibatches": 1, "hidden": (8,)}
GAINS = np.array([1, 4, 9, 16, 25])
EXPECTED = {
    "distance": 5,
    "body.mass": 7,
    "sum:gain": 55,
    "min:gain": 1,
    "mean:distance": 5,
    "sharpe:gain": GAINS.mean() / GAINS.std(ddof=1),
    "sharpe:body.mass": 0,
}


class JaxWalk(canter.Env):
    observation_space, action_space = Box(0, 5, (1,)), Discrete(2)

    def reset(self, key):
        return jnp.zeros(()), jnp.zeros(1)

    def step(self, time, action, key):
        time += 1
        distance = jnp.where(time == 5, 5, jnp.nan)
        info = {"gain": time**2, "body": {"mass": 7}, "distance": distance, "success": False}
        return time, canter.Step(time[None], 1.0 * action, time == 5, info=info)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return train("ppo", Walk, steps=8, out=tmp_path_factory.mktemp("walk"), **SMALL).policy


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (JaxWalk, {}),
        (Walk, {"num_envs": 2}),
        (Walk, {"num_envs": 2, "workers": 2, "env_groups": 2}),
        *((partial(SyncVectorEnv, [Walk] * 2, autoreset_mode=mode), {}) for mode in AutoresetMode),
    ],
)
def test_measures_are_the_same_from_every_kind_of_environment(policy, env, options):
    episodes = 1030 if env is JaxWalk else 5  # so that lanes take further episodes
    score = canter.evaluate(policy, env, episodes, measures=[*EXPECTED, "sum:reward"], **options)
    for text, value in EXPECTED.items():
        np.testing.assert_allclose(score.measures[text.replace(":", "_")], [value] * episodes, 1e-5)
    np.testing.assert_array_equal(score.measures["sum_reward"], score.returns)


@given(st.lists(st.none() | st.floats(-100, 100, width=16), min_size=2).filter(any))
def test_running_totals_equal_numpys(values):
    measures = Measures([f"{kind}:x" for kind in ("last", "sum", "mean", "min", "max", "sharpe")])
    totals = measures.empty(1)
    for value in np.array(values, float):
        totals = measures.add(totals, np.full((1, 6), value), np.zeros(1))
    x = np.array([value for value in values if value is not None])
    sharpe = x.mean() / x.std(ddof=1) if np.ptp(x) else 0
    found = np.concatenate(list(measures.finish(totals).values()))
    np.testing.assert_allclose(
        found, [x[-1], x.sum(), x.mean(), x.min(), x.max(), sharpe], 1e-6, 1e-9
    )


@pytest.mark.parametrize(
    ("measure", "message"),
    [("distanse", "In 2 of 2 episodes"), ("total:gain", "summary"), ("return", "last:return")],
)
def test_a_bad_measure_is_named(policy, measure, message):
    with pytest.raises(canter.SettingError, match=message):
        canter.evaluate(policy, Walk, 2, measures=measure)


def test_a_sweep_is_a_table(run, policy):
    train("ppo", "tests.tasks:Walk", steps=8, seeds=2, out="run", **SMALL)
    flags = (
        "--episodes 2 --measure distance --sweep stride=0.5:1.5:3 --sweep 'label==1+1' --csv t.csv"
    )
    for folder in ("run", "run/seed-0"):
        swept = run(f"eval {folder} {flags}")["sweep"]
        assert [row["measures"]["distance"]["mean"] for row in swept] == [2.5, 5, 7.5]
        rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
        assert [(r["stride"], r["success"], r["label"]) for r in rows][2] == ("1.5", "1.0", "'=1+1")
    table = canter.sweep(
        policy, Walk, {"stride": np.array([1, 2])}, episodes=2, measures="distance"
    )
    assert [row["distance"] for row in table.rows] == [5, 10] and "10 (10 to 10)" in str(table)
    assert "Check env_kwargs" in run("eval run --sweep strife=1,2", 2)["error"]


def test_the_values_of_a_sweep():
    def values(text):
        return [point["x"] for point in points_of({"x": text})]

    assert values("2:8:4") == [2, 4, 6, 8] and values("0:1:3") == [0, 0.5, 1]
    assert values("ant, (1, 2),true") == ["ant", (1, 2), True]
    for text in ("", "1:5", "0:1:1e9"):
        with pytest.raises(canter.SettingError):
            values(text)


@pytest.mark.parametrize(
    ("scores", "settings", "reason"),
    [
        ([1, 5], {"stop_at": 5}, "target"),
        ([5, 1], {"stop_at": 5}, None),
        ([5, 1], {"stop_at": 2, "minimize": True}, "target"),
        ([1, 3, 2, 3], {"patience": 2}, "plateau"),
        ([1, 3, 2, 3.1], {"patience": 2}, None),
        ([1, 3, 2, 3.1], {"patience": 2, "min_gain": 0.5}, "plateau"),
        ([3, 2, 1], {"patience": 1, "minimize": True}, None),
    ],
)
def test_when_to_stop(scores, settings, reason):
    rows = [row for score in scores for row in ({"eval_return": score}, {})]
    assert stop_reason(rows, Options(**settings)) == reason


def test_each_seed_stops_at_its_target_with_that_policy_saved(run):
    result = run("train ppo CartPole-v1 --stop-at 100 --seeds 2 --out run")
    for one in result["runs"]:
        assert one["stopped"] == "target" and one["eval_return"] >= 100 and one["steps"] < 100_000
    assert run("eval run/seed-1")["mean"] > 70
    first = result["runs"][0]["steps"]
    assert run("resume run/seed-0")["steps"] == first
    assert run("resume run/seed-0 --stop-at 490")["steps"] > first


def test_a_plateau_of_a_measure_counts_across_a_resume():
    settings = {"monitor": "sum:gain", "patience": 3, "eval_every": 8, "eval_envs": 1, **SMALL}
    assert train("ppo", Walk, steps=16, out="run", **settings).stopped is None
    resumed = canter.resume("run", steps=800, progress=False)
    assert (resumed.stopped, resumed.steps, resumed.metrics[-1]["eval_sum_gain"]) == (
        "plateau",
        32,
        55,
    )


def test_success_must_be_reported_to_be_monitored():
    with pytest.raises(canter.SettingError, match="'success'"):
        train(
            "ppo",
            lambda: gymnasium.make("CartPole-v1"),
            monitor="success",
            eval_envs=1,
            steps=8,
            **SMALL,
        )
