from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import canter
from canter.core.interrupts import Interrupts
from canter.envs.probes import Match
from canter.runners.engine import Engine, seed_table
from canter.runners.fused import FusedRunner
from canter.runners.lanes import Episodes, Lanes, count_episodes
from tests.spy import Spy, train, weights
from tests.test_conformance import small, state_of


class Breaks(canter.Env):
    """Goes wrong at step 37, in a lane or two out of many."""

    observation_space = Dict(x=Box(-1, 1, (1,)), pick=Discrete(2), action_mask=MultiBinary(2))
    action_space = Discrete(2)

    def __init__(self, how):
        self.how = how

    def observe(self, bad):
        obs = {"x": jnp.zeros(1), "pick": 0, "action_mask": jnp.ones(2, bool)}
        wrong = {"x": jnp.nan, "pick": 2, "action_mask": False}
        return {k: jnp.where(bad & (k == self.how), wrong[k], x) for k, x in obs.items()}

    def reset(self, key):
        return (0, jax.random.uniform(key) < 0.25), self.observe(False)

    def step(self, state, action, key):
        bad = state[1] & (state[0] == 36)
        reward = jnp.where(bad & (self.how == "reward"), jnp.nan, 1.0)
        return (state[0] + 1, state[1]), canter.Step(self.observe(bad), reward)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("reward", "step 37: the reward is NaN"),
        ("x", "step 37: the observation holds NaN"),
        ("pick", "step 37: .* a choice outside its space"),
        ("action_mask", "step 38: the action mask allows no action"),
    ],
)
def test_a_fault_is_located_and_never_saved(how, message):
    with pytest.raises(canter.EnvError, match=rf"Environment \d+ .*{message}"):
        train(small("ppo"), Breaks(how), num_envs=32, steps=2560, out="run")
    assert np.isfinite(weights(canter.load("run"))).all()
    logged = Path("run/metrics.jsonl").read_text()
    assert '"episodes": 0' in logged
    assert "NaN" not in logged


def test_a_wrong_shape_is_caught_before_training():
    env = Breaks(None)
    env.observation_space = Dict(x=Box(-1, 1, (2,)))
    with pytest.raises(canter.EnvError, match=r"reset, the observation 'x' has shape \(1,\)"):
        train("ppo", env)


def test_divergence_stops_the_run_and_keeps_a_sound_policy():
    agent = small("ppo", optimizer="sgd", learning_rate=1e30, max_grad_norm=None, activation="relu")
    with pytest.raises(canter.CanterError, match=r"diverged.*Lower learning_rate"):
        train(agent, "Pendulum-v1", out="run")
    assert np.isfinite(weights(canter.load("run"))).all()


def test_the_window_holds_exactly_the_last_hundred_episodes():
    episodes = Episodes(jnp.zeros((50, 2)), jnp.zeros((100, 2)), jnp.uint32(0))
    done = 0
    for steps in (1, 5, 1):
        reward, yes = (
            done + jnp.arange(50.0 * steps).reshape(steps, 50),
            jnp.ones((steps, 50), bool),
        )
        rollout = canter.Trajectory({}, None, reward, {}, yes, ~yes, yes, None, {})
        episodes, _ = count_episodes(episodes, Lanes(*[None] * 4), rollout)
        done += 50 * steps
        assert sorted(episodes.recent[:done, 0]) == list(range(max(done - 100, 0), done))


def test_the_program_does_not_grow_with_the_number_of_updates():
    def size(updates):
        spec = canter.Spec(Box(0, 1), Discrete(2))
        engine = Engine.of(small("dqn", updates_per_step=updates), (), spec, 1, 1)
        state = jax.eval_shape(engine.init, seed_table(0), {})
        args = state, engine.empty_tally(), engine.blank_rollout(state), seed_table(0), 0
        return str(jax.make_jaxpr(engine.learn)(*args)).count("\n")

    assert size(1000) == size(1)


@pytest.mark.parametrize("name", [pytest.param("ppo", marks=pytest.mark.slow), "dqn"])
def test_seeds_in_one_program_are_ordinary_runs(name):
    agent = small(name, optimizer="momentum")
    runs = train(agent, "CartPole-v1", steps=256, seed=5, seeds=3, out="many")
    assert [run.path.name for run in runs] == ["seed-5", "seed-6", "seed-7"]
    alone = train(agent, "CartPole-v1", steps=256, seed=6)
    np.testing.assert_allclose(
        weights(canter.load("many/seed-6")), weights(alone.policy), atol=1e-4
    )
    assert runs[1].metrics[-1]["episodes"] == alone.metrics[-1]["episodes"]
    assert np.abs(weights(runs[0].policy) - weights(runs[1].policy)).max() > 0.1
    with pytest.raises(canter.StorageError, match="several seeds"):
        canter.load("many")
    assert canter.resume("many/seed-6", steps=512, progress=False).steps == 512
    assert [run.steps for run in canter.resume("many", steps=640, progress=False)] == [640] * 3


def test_resumed_seeds_equal_unbroken_ones():
    settings = {"steps": 2048, "seeds": 2, "num_envs": 4}
    whole = train(small("ppo"), "CartPole-v1", **settings)
    next(
        r
        for r in canter.iterate(small("ppo"), "CartPole-v1", out="cut", **settings)
        if r.steps > 999
    )
    for one, other in zip(whole, canter.resume("cut", progress=False), strict=True):
        jax.tree.map(np.testing.assert_array_equal, state_of(one), state_of(other))


def test_seeds_on_the_host_that_had_not_begun_resume_too():
    next(canter.iterate(Spy(), "CartPole-v1", backend="gymnasium", steps=96, seeds=2, out="cut"))
    assert [run.steps for run in canter.resume("cut", progress=False)] == [96, 96]


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        (canter.PPO(rollout=16, epochs=2, minibatches=4), {}),
        pytest.param(canter.PPO(rollout=16, memory="gru"), {"seeds": 2}, marks=pytest.mark.slow),
        pytest.param(canter.Rainbow(warmup=64, buffer_size=500), {}, marks=pytest.mark.slow),
        pytest.param(canter.TRPO(rollout=64, cg_steps=3), {}, marks=pytest.mark.slow),
        pytest.param(canter.ES(population=4, rollout=8), {}, marks=pytest.mark.slow),
    ],
)
def test_two_devices_give_the_result_of_one(agent, settings):
    agent = agent.replace(hidden=(8,), optimizer="sgd", learning_rate=0.01)
    settings = {"num_envs": 4, "steps": 512, "addons": ["normalize_obs"], **settings}
    one, two = (train(agent, "CartPole-v1", devices=n, **settings) for n in (1, 2))
    for this, that in zip(one, two, strict=True) if "seeds" in settings else [(one, two)]:
        np.testing.assert_allclose(weights(that.policy), weights(this.policy), atol=1e-5, rtol=1e-4)
        assert that.metrics[-1]["return_mean"] == this.metrics[-1]["return_mean"]


def test_each_device_has_its_part_of_the_lanes_also_after_a_restore():
    env, agent = Match(), canter.A2C(hidden=())
    engine = Engine.of(agent, (), canter.Spec(env.observation_space, env.action_space), 4, 1000)
    first, second = (FusedRunner(engine, env, [0], "cpu", Interrupts(), devices=2) for _ in "ab")
    first.start({})
    second.restore([jax.tree.map(np.array, first.arrays(0))], 0)
    second.advance(2)
    assert [part.data.shape for part in second.arrays(0)["lanes.first"].addressable_shards] == [
        (2,)
    ] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": 3}, "JAX finds 2"),
        ({"devices": 2, "num_envs": 3}, "must divide"),
        ({"devices": 2, "backend": "gymnasium"}, "needs a JAX environment"),
    ],
)
def test_devices_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(canter.SettingError, match=message):
        train("ppo", "CartPole-v1", **settings)
