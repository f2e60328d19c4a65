"""The parts of the value-based methods, each by itself."""

from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import canter
from canter.core.types import PRIORITY, WEIGHT
from canter.runners.engine import Engine, seed_table
from tests.spy import Spy, spy_on, train
from tests.tasks import Anything, Counter, OneLegal
from tests.test_conformance import small, state_of

slow = pytest.mark.slow


class Lure(canter.Env):
    """The last of four arms pays 0 or 4, and the others 1. Greed stays with the first."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(4)

    def reset(self, key):
        return (), jnp.zeros(1)

    def step(self, state, action, key):
        return (), canter.Step(
            jnp.zeros(1), jnp.where(action == 3, 4.0 * jax.random.bernoulli(key), 1), True
        )


@pytest.mark.parametrize(
    "noise",
    [
        {"noisy": True, "noisy_std": 2.0},
        {"parameter_noise": True, "noise_kl": 1.0, "perturb_every": 1},
        {},
    ],
    ids=str,
)
def test_noise_in_the_weights_finds_what_greed_does_not(noise):
    agent = small("dqn", epsilon=0, warmup=0, hidden=(), **noise)
    assert (train(agent, Lure(), steps=3000).policy([0]) == 3) == bool(noise)


def test_distributional_values_learn_the_distribution():
    settings = {"distributional": True, "atoms": 5, "value_range": (0, 4), "learning_rate": 0.02}
    run = train(small("dqn", epsilon=1, **settings), Lure(), steps=3000)
    model = run.policy.pure.model
    found = jax.nn.softmax(model.outputs(jnp.zeros(1)))
    np.testing.assert_allclose(found, [[0, 1, 0, 0, 0]] * 3 + [[0.5, 0, 0, 0, 0.5]], atol=0.1)
    assert run.metrics[-1]["at_limits"] == pytest.approx(0.25, abs=0.05)


def test_the_engine_draws_by_the_priorities_that_a_method_returns():
    class Ranking(Spy):
        def schedule(self, lanes):
            return canter.Schedule(6, 60, 64, updates_per_step=0.5, warmup=60, prioritized=True)

        def priority_exponents(self, clock):
            return 1.0, 1.0

        def update(self, model, state, batch, key, clock):
            return *super().update(model, state, batch, key, clock)[:2], {
                PRIORITY: batch.reward[0] ** 2
            }

    seen, run = spy_on(Counter, Ranking(), steps=300)
    reward, weight = seen.reward[-60:].ravel(), seen.extras[WEIGHT][-60:].ravel()
    shares = np.bincount(reward.astype(int))[1:] / len(reward)
    assert shares[0] < 0.15 and shares[2] > 0.55  # 1/14 and 9/14, but for the newest rows
    assert np.median(weight[reward == 1]) == pytest.approx(9 * np.median(weight[reward == 3]), 1e-3)
    assert PRIORITY not in run.metrics[-1]


class Rare(canter.Env):
    """One step in a hundred shows one of eight cues, and pays for the action that fits it."""

    observation_space, action_space = Box(0, 1, (8,)), Discrete(2)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 800)
        return cue, jax.nn.one_hot(cue, 8)

    def step(self, cue, action, key):
        return cue, canter.Step(jnp.zeros(8), (cue < 8) * (action == cue % 2), True)


@pytest.mark.parametrize("prioritized", [True, pytest.param(False, marks=slow)])
def test_priorities_learn_from_rare_steps_where_uniform_draws_do_not(prioritized):
    plain = {
        "hidden": (),
        "dueling": False,
        "optimizer": "sgd",
        "learning_rate": 0.05,
        "epsilon": 1,
    }
    how = {"prioritized": prioritized, "priority_exponent": 1, "importance_exponent": 0}
    agent = canter.DQN(batch_size=8, updates_per_step=0.5, n_step=1, **plain, **how)
    error = np.abs(
        train(agent, Rare(), steps=20_000, num_envs=8).policy.value(np.eye(8)) - 1
    ).mean()
    assert error < 0.1 if prioritized else error > 0.3


def test_weights_scale_the_loss_and_not_the_priorities():
    batch = canter.Trajectory(*[None] * 8, {WEIGHT: jnp.array([[1, 1 / 3]])})
    loss, found = canter.DQN().weighted(batch, jnp.array([[2.0, 18]]), jnp.array([[1.0, -3]]))
    assert loss == pytest.approx(4)
    np.testing.assert_allclose(found[PRIORITY], [1, 3], rtol=1e-6)


def test_burn_in_replaces_stale_memory_with_todays():
    agent = canter.DQN(memory="gru", memory_size=4, burn_in=3, sequence=2, n_step=1)
    assert agent.schedule(1).window == 5

    @jax.jit
    def memories(key):
        model = agent.model(canter.Spec(Box(-1, 1, (2,)), Discrete(2)), key)
        obs, stale = {"obs": jax.random.normal(key, (5, 2, 2))}, jax.random.normal(key, (5, 2, 4))
        first = jnp.zeros((5, 2), bool).at[1, 1].set(True)
        batch = agent.burnt_in(model, canter.Trajectory(obs, *[None] * 5, first, stale, {}))
        return batch, model.q.unroll(obs, stale[0], first)[1]

    batch, unrolled = memories(jax.random.key(0))
    assert len(batch.first) == 2
    np.testing.assert_allclose(batch.memory[0], unrolled[2], atol=1e-6)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=slow) for n in ("sac", "td3")] + ["rainbow"]
)
def test_a_recurrent_learner_with_burn_in_and_priorities(name):
    task = {"env_kwargs": {"continuous": name != "rainbow"}}
    agent = small(name, memory="gru", burn_in=2, prioritized=True)
    run = train(agent, "ProbeRecall-v0", steps=8192, num_envs=4, **task)
    assert canter.evaluate(run.policy, "ProbeRecall-v0", **task).mean > 0.9


@pytest.mark.parametrize(("noise", "memory"), [("gaussian", 0), ("ou", 0.7)])
def test_action_noise_has_its_size_and_its_memory(noise, memory):
    agent = canter.TD3(noise=noise, ou_theta=0.3, warmup=0, hidden=(), buffer_size=2000)
    engine = Engine.of(agent, (), canter.Spec(Box(-1, 1), Box(-1, 1)), 2000, 9)

    @jax.jit
    def two_steps(first):
        state, obs = engine.init(seed_table(0), {}), engine.spec.obs.zeros(2000)
        carried, actions = jnp.zeros((2000, engine.memory_size(state))), []
        for key in jax.random.split(jax.random.key(0)):
            how = carried, jnp.full(2000, first), key, key, engine.clock(0)
            choice, carried = engine.act(engine.actor(state), obs, *how)
            actions.append(choice.action.continuous[:, 0])
        assert choice.memory.shape == (2000, 0)  # the policy has none
        return actions

    one, two = two_steps(False)
    assert one.std() == pytest.approx(0.1, rel=0.1)
    assert np.polyfit(one, two, 1)[0] == pytest.approx(memory, abs=0.07)
    assert abs(np.polyfit(*two_steps(True), 1)[0]) < 0.07  # it starts again with each episode


def test_parameter_noise_adapts_to_its_size_in_actions():
    agent = small(
        "td3", noise="parameter", noise_std=0.3, epsilon=0, perturb_every=1, learning_rate=0
    )
    env = Anything(action_space=Box(-1, 1, (1,)))
    run = train(agent, env, steps=1600, log_norms=True)
    assert np.sqrt(np.mean(np.square(env.actions[800:]))) == pytest.approx(0.3, abs=0.07)
    assert abs(canter.load(run)([0.5, 0.5])) < 0.05
    assert run.metrics[-1]["gradient_norm/actor.heads.0.layers.1"] > 0


def test_linucb_is_ridge_regression():
    env, agent = Anything(action_space=Discrete(3)), canter.LinUCB(ridge=2.0, rollout=4)
    trainer = canter.Trainer(agent, env.observation_space, env.action_space)
    random, pulls = np.random.default_rng(0), []
    for x in random.uniform(-1, 1, (200, 2)).astype(np.float32):
        pulls.append((*x, 1, arm := trainer.act(x), x[arm % 2] + random.normal()))
        trainer.observe(pulls[-1][-1], x, True, False)
        trainer.learn()
    trainer.save("saved")
    roots = state_of(SimpleNamespace(path=Path("saved"), steps=200))["state.learner"]
    for arm, root in enumerate(roots):
        rows = np.array([pull for pull in pulls if pull[3] == arm])
        inverse = np.linalg.inv(rows[:, :3].T @ rows[:, :3] + 2 * np.eye(3))
        np.testing.assert_allclose(root @ root.T, inverse, atol=1e-5)
        weights = trainer.policy.pure.model.weights[arm]
        np.testing.assert_allclose(weights, inverse @ rows[:, :3].T @ rows[:, 4], atol=1e-4)


@pytest.mark.parametrize("alpha", [1, 0])
def test_linucb_needs_its_bonus_on_the_max_component_task(alpha):
    policy = train("linucb", "MaxComponent-v0", alpha=alpha).policy
    mean = canter.evaluate(policy, "MaxComponent-v0", 10_000).mean
    assert mean > 0.84 if alpha else mean < 0.7


@slow
@pytest.mark.parametrize(
    "name",
    ["reinforce", "a2c", "trpo", "acktr", "impala", "acer", "rainbow", "pqn", "es", "ga", "linucb"],
)
def test_masks_hold(name):
    run = train(small(name, population=4, episodes=1), OneLegal(), steps=256)
    assert canter.evaluate(canter.load(run), OneLegal(), 20, deterministic=False).mean == 4


def test_reinforce_does_not_take_a_cut_for_an_end():
    """Where every step pays the same for ever, no action is better than another."""
    no = jnp.zeros((6, 1), bool)
    cut = no.at[2].set(True)
    batch = canter.Trajectory({}, None, jnp.ones((6, 1)), {}, no, cut, jnp.roll(cut, 1), None, {})
    agent = canter.Reinforce(gamma=0.5)
    np.testing.assert_allclose(agent.advantages(batch), 0, atol=1e-6)
    assert agent.advantages(batch._replace(terminated=cut))[2] < -0.5


def test_a_fresh_schedule_starts_each_round_with_the_newest_rollout():
    class Replaying(Spy):
        def schedule(self, lanes):
            return canter.IMPALA(rollout=3, replay_ratio=2).schedule(lanes)

    seen, _ = spy_on(lambda: Counter(length=999), Replaying(), steps=120, num_envs=2)
    rounds = seen.reward.reshape(20, 3, 3, 2)
    np.testing.assert_array_equal(rounds[:, 0].reshape(60, 2).T, [np.arange(1, 61)] * 2)
    assert (np.diff(rounds, axis=2) == 1).all() and (rounds[:, 1:] < rounds[:, :1]).mean() > 0.7


class Lock(canter.Env):
    """Leave at once for 0.3, or get five choices right for 1."""

    observation_space, action_space = Discrete(5), Discrete(2)

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, time, action, key):
        right = action == time % 2
        reward = jnp.where(right, 1.0 * (time == 4), 0.3 * (time == 0))
        return time + 1, canter.Step(jnp.minimum(time + 1, 4), reward, ~right | (time == 4))


@slow
@pytest.mark.parametrize(("replay_ratio", "score"), [(8, 1.0), (0, 0.3)])
def test_acer_opens_a_lock_that_it_does_not_without_replay(replay_ratio, score):
    runs = train(canter.ACER(replay_ratio=replay_ratio), Lock(), steps=5000, seed=1000, seeds=5)
    assert [canter.evaluate(run.policy, Lock()).mean for run in runs] == pytest.approx([score] * 5)


def test_acers_truncated_gradient_is_unbiased():
    random = np.random.default_rng(0)
    (pi, behavior), q = random.dirichlet(np.ones(4), 2), random.normal(size=4)
    advantages, agent = jnp.array(q - pi @ q), canter.ACER(max_ratio=1.2)
    each = agent.ascent(pi, pi / behavior, jnp.arange(4), advantages, advantages)
    assert (pi / behavior).max() > 1.2
    np.testing.assert_allclose(behavior @ each, advantages, atol=1e-3)
