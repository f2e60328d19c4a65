"""What every registered method must do. A method is tested by being registered."""

import itertools
import logging

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import canter
from canter.catalogue import METHODS
from canter.envs.probes import Match
from canter.io.folder import Folder
from tests.spy import fused_then_host, train, weights

pytestmark = pytest.mark.parametrize("name", METHODS)
runners = pytest.mark.parametrize("backend", ["native", "gymnasium"])
SMALL = {
    "hidden": (32,),
    "memory_size": 16,
    "gamma": 0.9,
    "learning_rate": canter.Linear(5e-3, 0),
    "rollout": 8,
    "epochs": 4,
    "minibatches": 1,
    "warmup": 64,
    "batch_size": 64,
    "buffer_size": 2000,
    "updates_per_step": 0.5,
    "epsilon": canter.Linear(1, 0.1, 0.5),
    "target_every": 10,
    "tau": 0.1,
    # Without an entropy bonus, soft values are ordinary ones.
    "temperature": 1e-3,
    "learn_temperature": False,
}


def small(name, **changes):
    kind = METHODS[name]
    return kind(**{key: x for key, x in (SMALL | changes).items() if key in kind.hints()})


def probe_kwargs(name):
    try:
        METHODS[name]().check(canter.Spec(Box(0, 1), Discrete(2)))
    except canter.SettingError:
        return {"continuous": True}
    return {}


def fit(name, probe, backend="native", agent=None, **settings):
    settings = {"steps": 4096, "num_envs": 4, "env_kwargs": probe_kwargs(name), **settings}
    return train(agent or small(name), f"Probe{probe}-v0", backend=backend, **settings)


def score(name, policy, probe, **options):
    return canter.evaluate(policy, f"Probe{probe}-v0", env_kwargs=probe_kwargs(name), **options)


def state_of(run):
    checkpoints = Folder(run.path).checkpoints
    return checkpoints.read(checkpoints.path(run.steps))[0]


@pytest.mark.quick
@runners
def test_values_are_discounted_and_stop_at_the_end(name, backend):
    run = fit(name, "Delay", backend)
    assert run.runner == {"native": "fused", "gymnasium": "host"}[backend]
    np.testing.assert_allclose(run.policy.value(np.eye(2)), [0.9, 1.0], atol=0.03)


@runners
def test_a_time_limit_is_not_an_end(name, backend):
    """Treating it as one would give a value of about 3.6."""
    policy = fit(name, "Endless", backend, small(name, learning_rate=0.02), steps=8192).policy
    assert policy.value(np.ones(2)) == pytest.approx(10, abs=0.5)


def test_values_are_in_raw_units_under_reward_normalisation(name):
    policy = fit(name, "Endless", steps=8192, addons=["normalize_reward"]).policy
    assert policy.value(np.ones(2)) == pytest.approx(10, abs=0.5)


def test_actions_follow_observations(name):
    assert score(name, fit(name, "Match").policy, "Match").mean > 0.9


@pytest.mark.parametrize(("memory", "backend"), [("gru", "native"), ("lstm", "gymnasium")])
def test_memory_solves_what_no_memory_cannot(name, memory, backend):
    policy = fit(name, "Recall", backend, small(name, memory=memory), steps=8192).policy
    assert score(name, policy, "Recall", backend=backend).mean > 0.9
    if backend == "native":
        control = fit(name, "Recall", steps=8192).policy
        assert abs(score(name, control, "Recall", episodes=1000).mean) < 0.15


def test_runners_and_trainer_agree(name):
    """On a task with no randomness of its own, all three take the same steps."""
    settings = {"steps": 256, "num_envs": 1, "addons": ["normalize_obs", "normalize_reward"]}
    agent = small(name, memory="gru", optimizer="momentum", updates_per_step=0.125)
    fused, host = (fit(name, "Endless", b, agent, **settings) for b in ("native", "gymnasium"))
    np.testing.assert_allclose(weights(fused.policy), weights(host.policy), atol=1e-4)
    assert fused.metrics[-1]["return_mean"] == host.metrics[-1]["return_mean"] == 5

    env = gymnasium.make("canter/ProbeEndless-v0", **probe_kwargs(name))
    del settings["num_envs"]
    trainer = canter.Trainer(agent, env.observation_space, env.action_space, **settings)
    untrained, (obs, _) = weights(trainer.policy), env.reset()
    for _ in range(256):
        obs, reward, terminated, truncated, _ = env.step(trainer.act(obs))
        trainer.observe(reward, obs, terminated, truncated)
        trainer.learn()
        obs = env.reset()[0] if truncated else obs
    np.testing.assert_array_equal(weights(trainer.policy), weights(host.policy))
    assert np.abs(untrained - weights(host.policy)).max() > 0.01


def stop_halfway(name, backend, agent, **settings):
    settings = {"steps": 1024, "num_envs": 4, "env_kwargs": probe_kwargs(name), **settings}
    for report in canter.iterate(agent, "ProbeRecall-v0", backend=backend, out="cut", **settings):
        if report.steps >= 512:
            break
    return report


@pytest.mark.quick
def test_a_resumed_fused_run_equals_the_unbroken_one(name):
    agent, addons = small(name, memory="lstm"), ["normalize_obs", "normalize_reward"]
    whole = fit(name, "Recall", agent=agent, steps=1024, addons=addons, eval_every=300)
    stop_halfway(name, "native", agent, addons=addons, log_every=64, checkpoint_every=256)
    resumed = canter.resume("cut", progress=False)
    assert resumed.steps == 1024
    for (key, x), y in zip(state_of(whole).items(), state_of(resumed).values(), strict=True):
        assert x.tobytes() == y.tobytes(), key
    assert [row["steps"] for row in resumed.metrics] == list(range(64, 1025, 64))


def test_a_resumed_host_run_keeps_its_schedules_optimiser_and_replay(name):
    stopped = stop_halfway(name, "gymnasium", small(name))
    before = state_of(stopped)
    resumed = canter.resume("cut", progress=False)
    after = state_of(resumed)
    for gauge in {"learning_rate", "epsilon"} & stopped.metrics.keys():
        assert all(a >= b for a, b in itertools.pairwise(row[gauge] for row in resumed.metrics))
    counts = [key for key in after if key.startswith("state.learner") and key.endswith("count")]
    assert any(before[key] for key in counts)
    assert all(after[key] >= 2 * before[key] for key in counts)
    if "state.replay.steps.reward" in after:
        old, new = (state["state.replay.steps.reward"] for state in (before, after))
        np.testing.assert_array_equal(new[:128], old[:128])
        assert new[128:256].any()


def test_a_loaded_policy_acts_identically(name):
    run = fit(name, "Match", steps=512, addons=["normalize_obs"])
    loaded, obs = canter.load(run.path), np.random.default_rng(0).uniform(-1, 1, (50, 2))
    np.testing.assert_array_equal(loaded(obs), run.policy(obs))
    np.testing.assert_array_equal(loaded(obs, False), run.policy(obs, False))
    np.testing.assert_array_equal(loaded.value(obs), run.policy.value(obs))
    np.testing.assert_allclose([loaded(one) for one in obs], loaded(obs), atol=1e-6)
    assert loaded.action_space.contains(loaded(obs[0]))


@runners
def test_nothing_compiles_after_the_first_report(name, backend, caplog):
    settings = {"steps": 1024, "num_envs": 4, "eval_every": 128}
    settings |= {"log_every": 128, "checkpoint_every": 256}
    reports = canter.iterate(
        small(name), "ProbeMatch-v0", backend=backend, env_kwargs=probe_kwargs(name), **settings
    )
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        next(reports)
        assert "Compiling" in caplog.text
        caplog.clear()
        assert len(list(reports)) == 7
    assert "Compiling" not in caplog.text


@fused_then_host
def test_seeds_repeat_and_differ_and_evaluation_changes_nothing(name, backend):
    plain = fit(name, "Match", backend, steps=512, seed=3)
    watched = fit(name, "Match", backend, steps=512, seed=3, eval_every=96, log_every=32)
    other = fit(name, "Match", backend, steps=512, seed=4)
    np.testing.assert_array_equal(weights(plain.policy), weights(watched.policy))
    assert not np.array_equal(weights(plain.policy), weights(other.policy))
    assert sum("eval_return" in row for row in watched.metrics) == 6


def test_floats_are_leaves_so_a_sweep_is_a_vmap(name):
    agents = [small(name, gamma=gamma) for gamma in (0.5, 0.9)]
    stacked = jax.tree.map(lambda *leaves: jnp.array(leaves), *agents)
    env = Match(**probe_kwargs(name))
    spec = canter.Spec(env.observation_space, env.action_space)

    def begin(agent):
        return agent.gamma, agent.init(agent.model(spec, jax.random.key(0)))

    assert jax.eval_shape(jax.vmap(begin), stacked)[0].shape == (2,)
