"""What every registered method that plays must do. A method is tested by being registered.

Each case compiles a program, so by default a test runs for the methods that it names, and the
rest run with `-m slow`.
"""

import itertools
import logging

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import canter
from canter import catalogue
from canter.envs.as_gymnasium import Single
from canter.envs.probes import Endless, Match
from canter.io.folder import Folder
from tests.spy import train, weights

METHODS = {name: kind for name, kind in catalogue.METHODS.items() if not kind.offline}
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


EVOLVING = {"population": 16, "episodes": 8, "rollout": 3, "noise_std": 0.2, "hidden": ()}
OWN = {
    "acktr": {"learning_rate": canter.Linear(0.25, 0), "max_kl": 0.01},
    "es": EVOLVING | {"learning_rate": canter.Linear(0.1, 0)},
    "ga": EVOLVING,
    "gcg": {"horizon": 2, "cell_size": 16},
    "mbpo": {"model_hidden": (32,), "model_learning_rate": 5e-3, "model_warmup": 100},
    "trpo": {"max_kl": 0.03},
}
# These take one gradient step, or none, where the others take several.
LONGER = {"reinforce": 2, "a2c": 3, "a3c": 3, "impala": 3, "acktr": 2, "es": 6, "ga": 6}


def remembers(kind):
    return "memory" in kind.hints() and kind is not canter.MBPO  # which refuses it


def small(name, **changes):
    kind, settings = METHODS[name], SMALL | OWN.get(name, {}) | changes
    settings |= {} if remembers(kind) else {"memory": None}
    return kind(**{key: x for key, x in settings.items() if key in kind.hints()})


def probe_kwargs(name):
    try:
        METHODS[name]().check(canter.Spec(Box(0, 1), Discrete(2)))
    except canter.SettingError:
        return {"continuous": True}
    return {}


def has_critic(name):
    env = Match(**probe_kwargs(name))
    spec = canter.Spec(env.observation_space, env.action_space)
    model = jax.eval_shape(lambda: small(name).model(spec, jax.random.key(0)))
    return type(model).value is not canter.Model.value


REMEMBERING = [name for name, kind in METHODS.items() if remembers(kind)]
# A bandit has no later steps to value.
VALUING = [name for name in METHODS if name != "linucb" and has_critic(name)]


def over(names, native="", gymnasium=None):
    """A case for each method, and for each runner if both are given. Those named run by default."""
    usual = {"native": native} | ({} if gymnasium is None else {"gymnasium": gymnasium})
    cases = [
        pytest.param(
            *(name, backend)[: len(usual)],
            marks=[pytest.mark.slow] * (chosen != "all" and name not in chosen.split()),
        )
        for backend, chosen in usual.items()
        for name in names
    ]
    return pytest.mark.parametrize(["name", "backend"][: len(usual)], cases)


def fit(name, probe, backend="native", agent=None, **settings):
    settings = {"steps": 4096, "num_envs": 4, "env_kwargs": probe_kwargs(name), **settings}
    return train(agent or small(name), f"Probe{probe}-v0", backend=backend, **settings)


def learn(name, probe, backend="native", agent=None, steps=4096, **settings):
    return fit(name, probe, backend, agent, steps=steps * LONGER.get(name, 1), **settings)


def score(name, policy, probe, **options):
    return canter.evaluate(policy, f"Probe{probe}-v0", env_kwargs=probe_kwargs(name), **options)


def state_of(run):
    checkpoints = Folder(run.path).checkpoints
    return checkpoints.read(checkpoints.path(run.steps))[0]


@over(VALUING, "ppo dqn sac", "acktr acer pqn ddpg")
def test_values_are_discounted_and_stop_at_the_end(name, backend):
    run = learn(name, "Delay", backend)
    assert run.runner == {"native": "fused", "gymnasium": "host"}[backend]
    np.testing.assert_allclose(run.policy.value(np.eye(2)), [0.9, 1.0], atol=0.03)


@over(VALUING, "ppo dqn sac", "")
def test_a_time_limit_is_not_an_end(name, backend):
    """Treating it as one would give a value of about 3.6."""
    agent = small(name, learning_rate=OWN.get(name, {}).get("learning_rate", 0.02))
    policy = learn(name, "Endless", backend, agent, steps=8192).policy
    assert policy.value(np.ones(2)) == pytest.approx(10, abs=0.5)


@over(VALUING, "dqn")
def test_values_are_in_raw_units_under_reward_normalisation(name):
    policy = learn(name, "Endless", steps=8192, addons=["normalize_reward"]).policy
    assert policy.value(np.ones(2)) == pytest.approx(10, abs=0.5)


@over(METHODS, "linucb")
def test_actions_follow_observations(name):
    assert score(name, learn(name, "Match").policy, "Match").mean > 0.9


@over(REMEMBERING, "ppo dqn sac reinforce a2c trpo impala td3 es", "ppo")
def test_memory_solves_a_task_that_needs_it(name, backend):
    agent = small(name, memory={"native": "gru", "gymnasium": "lstm"}[backend])
    policy = learn(name, "Recall", backend, agent, steps=8192).policy
    assert score(name, policy, "Recall", backend=backend).mean > 0.9


@over(REMEMBERING, "ppo")
def test_without_memory_that_task_is_not_solved(name):
    control = learn(name, "Recall", steps=8192).policy
    assert abs(score(name, control, "Recall", episodes=1000).mean) < 0.15


class Counting(Endless):
    """Pays for the second action, or a positive one."""

    def step(self, state, action, key):
        return state, canter.Step(jnp.ones(2), self.matches(action, 1.0))


@over(METHODS, "ppo dqn")
def test_runners_and_trainer_agree(name):
    """On a task with no randomness of its own, all three take the same steps."""
    addons = ["normalize_obs", "normalize_reward"]
    few = {"population": 4, "episodes": 1, "rollout": 5} if name in ("es", "ga") else {}
    few |= {"damping": 0.1}  # ACKTR's inverse magnifies rounding by one over this
    agent = small(name, memory="gru", optimizer="momentum", updates_per_step=0.125, **few)
    task, steps = Counting(**probe_kwargs(name)), 240
    fused, host = (
        train(agent, task, backend=backend, time_limit=5, steps=steps, num_envs=1, addons=addons)
        for backend in ("native", "gymnasium")
    )
    np.testing.assert_allclose(weights(fused.policy), weights(host.policy), atol=1e-4)
    assert fused.metrics[-1]["return_mean"] == pytest.approx(
        host.metrics[-1]["return_mean"], abs=1e-3
    )

    env = gymnasium.wrappers.TimeLimit(Single(task), 5)
    spaces = env.observation_space, env.action_space
    trainer = canter.Trainer(agent, *spaces, steps=steps, addons=addons)
    untrained, (obs, _) = weights(trainer.policy), env.reset()
    for _ in range(steps):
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


@over(METHODS, "ppo")
def test_a_resumed_fused_run_equals_the_unbroken_one(name):
    agent, addons = small(name, memory="lstm", rollout=8), ["normalize_obs", "normalize_reward"]
    whole = fit(name, "Recall", agent=agent, steps=1024, addons=addons, eval_every=300)
    stop_halfway(name, "native", agent, addons=addons, log_every=64, checkpoint_every=256)
    resumed = canter.resume("cut", progress=False)
    assert resumed.steps == 1024
    for (key, x), y in zip(state_of(whole).items(), state_of(resumed).values(), strict=True):
        assert x.tobytes() == y.tobytes(), key
    assert [row["steps"] for row in resumed.metrics] == list(range(64, 1025, 64))


@over(METHODS, "ppo sac")
def test_a_resumed_host_run_keeps_its_schedules_optimiser_and_replay(name):
    stopped = stop_halfway(name, "gymnasium", small(name, episodes=1))
    before = state_of(stopped)
    resumed = canter.resume("cut", progress=False)
    after = state_of(resumed)
    for gauge in {"learning_rate", "epsilon"} & stopped.metrics.keys():
        assert all(a >= b for a, b in itertools.pairwise(row[gauge] for row in resumed.metrics))
    counters = ("count", "generation.number")
    counts = [key for key in after if key.startswith("state.learner") and key.endswith(counters)]
    assert any(before[key] for key in counts) or name == "linucb"
    assert all(after[key] >= 2 * before[key] - 1 for key in counts)  # a cut wave is played again
    if "state.replay.steps.reward" in after:
        old, new = (state["state.replay.steps.reward"] for state in (before, after))
        np.testing.assert_array_equal(new[:128], old[:128])
        assert new[128:256].any()


@over(METHODS, "sac ga")
def test_a_loaded_policy_acts_identically(name):
    run = fit(name, "Match", steps=512, addons=["normalize_obs"])
    loaded, obs = canter.load(run.path), np.random.default_rng(0).uniform(-1, 1, (50, 2))
    np.testing.assert_array_equal(loaded(obs), run.policy(obs))
    np.testing.assert_array_equal(loaded(obs, False), run.policy(obs, False))
    if has_critic(name):
        np.testing.assert_array_equal(loaded.value(obs), run.policy.value(obs))
    np.testing.assert_allclose([loaded(one) for one in obs], loaded(obs), atol=1e-6)
    assert loaded.action_space.contains(loaded(obs[0]))


@over(METHODS, "ppo", "")
def test_nothing_compiles_after_the_first_report(name, backend, caplog):
    settings = {"steps": 1024, "num_envs": 4, "eval_every": 128}
    settings |= {"log_every": 128, "checkpoint_every": 256}
    reports = canter.iterate(
        small(name, rollout=8),
        "ProbeMatch-v0",
        backend=backend,
        env_kwargs=probe_kwargs(name),
        **settings,
    )
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        next(reports)
        assert "Compiling" in caplog.text
        caplog.clear()
        assert len(list(reports)) == 7
    assert "Compiling" not in caplog.text


@over(METHODS, "ppo", "")
def test_seeds_repeat_and_differ_and_evaluation_changes_nothing(name, backend):
    agent = small(name, rollout=8, episodes=1)
    plain = fit(name, "Match", backend, agent, steps=512, seed=3)
    watched = fit(name, "Match", backend, agent, steps=512, seed=3, eval_every=96, log_every=32)
    other = fit(name, "Match", backend, agent, steps=512, seed=4)
    np.testing.assert_array_equal(weights(plain.policy), weights(watched.policy))
    assert not np.array_equal(weights(plain.policy), weights(other.policy))
    assert sum("eval_return" in row for row in watched.metrics) == 6


@over(METHODS, "all")
def test_floats_are_leaves_so_a_sweep_is_a_vmap(name):
    agents = [small(name, gamma=gamma) for gamma in (0.5, 0.9)]
    stacked = jax.tree.map(lambda *leaves: jnp.array(leaves), *agents)
    env = Match(**probe_kwargs(name))
    spec = canter.Spec(env.observation_space, env.action_space)

    def begin(agent):
        key = jax.random.key(0)
        return agent.gamma, agent.start(agent.model(spec, key), 4, key)

    assert jax.eval_shape(jax.vmap(begin), stacked)[0].shape == (2,)
