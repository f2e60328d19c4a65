"""The host runner without lockstep."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.core.env import HostStep
from canter.runners.backlog import Row, Scores
from canter.runners.engine import Engine
from canter.runners.stretches import Stretches
from tests.spy import SEEN, Spy, spy_on, train
from tests.tasks import Counter, Faulty, Paced, Reach
from tests.test_conformance import score, small

SPEC = canter.Spec(Counter().observation_space, Counter().action_space)


@given(st.sampled_from([None, 1000]), st.booleans(), st.integers(0, 1000))
def test_blocks_hold_each_step_once_and_in_order_and_a_replay_is_told_of_cuts(
    buffer, records, seed
):
    addons = (canter.BestProgress(),) * records
    engine = Engine.of(Spy(rollout=4, buffer=buffer), addons, SPEC, 3, 1)
    stretches, random, made, blocks = (
        Stretches(engine, 3, False),
        np.random.default_rng(seed),
        [0] * 3,
        [],
    )
    no, step = np.zeros(1, bool), HostStep(*[None] * 6)
    while len(blocks) < 6:
        group = random.choice(3, p=[0.8, 0.15, 0.05])
        if stretches.wants(group):
            made[group] += 1
            name = np.array([1000.0 * group + made[group]])
            stretches.add(group, Row({}, name, name, {}, no, no, no), step, 0, Scores(3))
        if stretches.ready and random.random() < 0.5:
            blocks.append(stretches.take()[0])
    assert all((np.diff(block.reward, axis=0) == 1).all() for block in blocks)
    rows = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
    for group in range(3):
        own = np.sort(rows.reward[rows.reward // 1000 == group]) % 1000
        np.testing.assert_array_equal(own, 1 + np.arange(len(own)))
    jumps = np.diff(rows.reward, axis=0) != 1
    assert jumps.any() != records  # the fast one gives more, unless an add-on needs whole streams
    np.testing.assert_array_equal(rows.first[1:], jumps & bool(buffer))


def test_a_slow_simulator_holds_nobody_up_and_every_row_is_a_real_step():
    how = {"num_envs": 2, "lockstep": False, "steps": 10**6, "log_every": 12}
    SEEN.clear()
    for report in canter.iterate(Spy(), Paced, **how):
        if report.metrics["restarts"] and (SEEN[-1].reward > 100).any():
            break
    seen = jax.tree.map(lambda *parts: np.concatenate(parts), *SEEN)
    assert 0 < (seen.reward > 100).mean() < 0.4 and report.metrics["lag_max"] >= 1
    np.testing.assert_array_equal(seen.next_obs["obs"], seen.obs["obs"] + 1)
    np.testing.assert_array_equal(seen.reward % 100, seen.next_obs["obs"][..., 0])
    np.testing.assert_array_equal(seen.extras["saw"], seen.obs["obs"])
    np.testing.assert_array_equal(seen.truncated, seen.reward % 100 == 10)
    assert not seen.terminated.any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "a2c", "acer", "dqn"])
def test_it_learns_with_memory_and_resumes(name):
    how = {"num_envs": 4, "workers": 2, "lockstep": False, "eval_every": 4096}
    first = train(small(name, memory="gru"), "ProbeRecall-v0", steps=4096, **how)
    run = canter.resume(first.path, steps=24576, progress=False)
    assert run.runner == "host" and score(name, run.policy, "Recall").mean > 0.9


@pytest.mark.slow
def test_hindsight_shares_the_first_worker():
    agent = canter.TD3(hidden=(64, 64), batch_size=128, gamma=0.9, updates_per_step=0.25)
    run = train(agent, Reach, addons=["her"], num_envs=2, lockstep=False, steps=10_000)
    assert canter.evaluate(run.policy, Reach).success_rate > 0.8


@pytest.mark.slow
def test_a_hung_worker_is_named_and_replaced(caplog):
    how = {"num_envs": 2, "lockstep": False, "step_timeout": 0.5, "steps": 3000}
    _, run = spy_on(Faulty, env_kwargs={"how": "hang", "once": "once", "pause": 0.001}, **how)
    assert run.metrics[-1]["restarts"] == 1 and "did not finish step in 0.5 s" in caplog.text


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Counter(), {}, "in worker processes"),
        (Counter, {"workers": 0}, "in worker processes"),
        (Counter, {"num_envs": 3, "workers": 2}, "divide"),
        (Counter, {"method": "es"}, "needs lockstep"),
    ],
)
def test_what_cannot_leave_lockstep_is_refused(env, settings, message):
    with pytest.raises(canter.SettingError, match=message):
        train(**{"method": "ppo", "env": env, "lockstep": False, **settings})
