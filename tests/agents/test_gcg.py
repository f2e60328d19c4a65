import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import canter
from canter import DQN, GCG
from canter.agents.action_values import QModel, q_targets
from canter.agents.planner import Planner, Search
from canter.core.actions import Action, Actions
from canter.core.types import Trajectory
from tests.shipping.test_export import assert_acts_alike, policy_of
from tests.spy import train
from tests.tasks import OneLegal
from tests.test_conformance import small

NUMBERS, WORD = Box(-1, 1, (3,)), np.uint32(7)
MASKED = canter.Spec(Dict(x=NUMBERS, action_mask=MultiBinary(3)), Discrete(3))
slow = pytest.mark.slow


def pair(agent):
    """Two models that disagree."""
    model = policy_of(agent, MASKED.obs.space, MASKED.actions.space).pure.model
    model = jax.tree.map(np.array, model)
    return model, jax.tree.map(np.flip, model)


def windows(agent, lanes=40, memory=0):
    """Random steps, with every kind of end among them."""
    random, shape = np.random.default_rng(0), (agent.schedule(1).window, lanes)

    def obs():
        mask = np.arange(3) != random.integers(4, size=(*shape, 1))
        return {"x": random.normal(size=(*shape, 3)).astype(np.float32), "action_mask": mask}

    terminated, truncated, cut = random.random((3, *shape)) < 0.12
    first = np.roll(terminated | truncated | cut, 1, axis=0)
    action = Action(random.integers(3, size=(*shape, 1)), np.zeros((*shape, 0)))
    reward, kept = random.normal(size=shape), random.normal(size=(*shape, memory))
    return Trajectory(obs(), action, reward, obs(), terminated, truncated, first, kept, {})


class OneStep(QModel):
    """A planner's values of single actions, for DQN's code."""

    planner: Planner | None = None

    def outputs(self, features):
        return self.planner.outputs(features[..., None, :], jnp.eye(3)[None])[0][..., None]


@pytest.mark.parametrize(("n_step", "memory"), [(1, None), (3, "gru")])
def test_with_a_horizon_of_one_the_target_is_double_dqns(n_step, memory):
    shared = {"n_step": n_step, "memory": memory, "memory_size": 4, "sequence": 3, "gamma": 0.9}
    agent, dqn = GCG(horizon=1, hidden=(8,), **shared), DQN(**shared)
    (model, old), batch = pair(agent), windows(dqn, memory=4 if memory else 0)

    @jax.jit
    def targets(model, old, batch):
        chooser, target = (OneStep(x.network, MASKED, planner=x) for x in (model, old))
        theirs = q_targets(dqn, chooser, target, batch), q_targets(dqn, target, target, batch)
        return agent.targets(model, old, batch, WORD)[0][0], *theirs

    ours, double, single = targets(model, old, batch)
    assert agent.schedule(1).window == dqn.schedule(1).window
    np.testing.assert_allclose(ours, double, atol=1e-5)
    assert np.abs(double - single).max() > 0.01


@pytest.mark.parametrize(("bootstrap", "collision"), [(True, False), (False, True)])
def test_each_horizons_target_matches_a_plain_loop(bootstrap, collision):
    agent = GCG(horizon=3, n_step=2, gamma=0.9, hidden=(8,), lattice=True)
    agent = agent.replace(bootstrap=bootstrap, collision=collision)
    (model, _), batch = pair(agent), windows(agent)
    target, known, _ = map(np.array, jax.jit(agent.targets)(model, model, batch, WORD))
    value = np.array(jax.jit(Planner.value)(model, batch.next_obs, batch.memory))
    reward = -1.0 * batch.terminated if collision else batch.reward
    for horizon, lane in itertools.product(range(3), range(40)):
        total = 0
        for time in range(horizon + 2):
            total += 0.9**time * reward[time, lane]
            ended = batch.terminated[time, lane]
            if time == horizon + 1 or batch.first[time + 1, lane]:
                break
        total += (bootstrap and not ended) * 0.9 ** (time + 1) * value[time, lane]
        assert target[horizon, 0, lane] == pytest.approx(total, abs=1e-5)
        assert known[horizon, 0, lane] == (bootstrap or ended or time == horizon + 1)


def test_actions_are_replaced_only_after_the_end_or_by_later_illegal_ones():
    agent = GCG(horizon=3)
    batch, last = windows(agent, 400), np.minimum(np.arange(3), 1)[:, None, None].repeat(400, 2)
    shown = np.array(jax.jit(lambda x: agent.sequences(MASKED, x, last, WORD))(batch))
    shown = shown[:, 0].argmax(-1)
    changed = shown != batch.action.discrete[..., 0]
    assert not changed[0].any() and changed[1].any()
    assert not batch.obs["action_mask"][1, np.arange(400), shown[1]][changed[1]].any()
    assert changed[2].mean() == pytest.approx(2 / 3, abs=0.07)


def sequences(space, *search):
    return np.array(jax.jit(lambda: Search(*search).sequences(Actions(space), WORD))())


def test_a_lattice_holds_every_sequence_once():
    numbers = sequences(Box(0, 5, (1,)), 4, 2, None, 3)[..., 0].T.tolist()
    assert numbers == [[a, a, b, b] for a, b in itertools.product([-1, 0, 1], repeat=2)]
    codes = sequences(MultiDiscrete([2, 3]), 2, 1, 36, 3).swapaxes(0, 1)
    assert len(codes) == len(np.unique(codes, axis=0)) == 36


def test_random_sequences_start_with_each_action_in_turn():
    chosen = sequences(Discrete(3), 8, 1, 100, 3).argmax(-1)
    np.testing.assert_array_equal(chosen[0], np.repeat([0, 1, 2], 34))
    np.testing.assert_allclose(np.bincount(chosen[1:].ravel()) / chosen[1:].size, 1 / 3, atol=0.05)


@pytest.mark.parametrize(
    ("weighting", "weights"),
    [("mean", [1, 1, 1]), ("final", [0, 0, 1]), ("exponential", [1, 0.9, 0.81])],
)
def test_the_policy_takes_the_legal_start_of_the_best_weighted_sequence(weighting, weights):
    agent = GCG(horizon=3, hidden=(8,), weighting=weighting)
    model, obs = pair(agent)[0], jax.tree.map(lambda x: x[0], windows(agent).obs)
    every = np.array(list(itertools.product(range(3), repeat=3))).T

    @jax.jit
    def run(model):
        blank, features = jnp.zeros((40, 0)), model.network.encoder(obs)
        outputs = model.outputs(features[:, None], jnp.eye(3)[every])
        return outputs, model(obs, blank)[0].best(), model.value(obs, blank)

    outputs, action, value = run(model)
    scores = np.average(outputs, 0, weights) - 1e9 * ~obs["action_mask"][:, every[0]]
    np.testing.assert_array_equal(action, every[0, scores.argmax(1)])
    np.testing.assert_allclose(value, scores.max(1), atol=1e-5)


class Cliff(canter.Env):
    """A first action to the right is a fall two steps later, seven times in ten. Nothing pays."""

    observation_space, action_space = Box(-1, 3, (2,)), Box(-1, 1, (1,))

    def reset(self, key):
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, state, action, key):
        time, side = state[0] + 1, jnp.where(state[0] == 0, jnp.sign(action[0]), state[1])
        fell = (time == 3) & (side > 0) & jax.random.bernoulli(key, 0.7)
        state = jnp.stack([time, side])
        return state, canter.Step(state, 0.0, fell, time == 3)


def test_collisions_are_predicted_with_their_probability_and_avoided():
    agent = small("gcg", horizon=3, collision=True, bootstrap=False, gamma=1, epsilon=1)
    policy = train(agent, Cliff(), steps=6000, num_envs=4).policy
    assert policy(np.zeros(2))[0] < 0
    values = policy.value(np.array([[0, 0], [2, 1], [2, -1]]))
    assert values[0] > -0.05 and values[2] > -0.2
    features, right = jnp.zeros(2), jnp.full((3, 1), 0.7)
    chances = jax.nn.sigmoid(jax.jit(Planner.outputs)(policy.pure.model, features, right))
    np.testing.assert_allclose(chances, [0, 0, 0.7], atol=0.1)


@slow
@pytest.mark.parametrize("in_obs", [True, False])
def test_masks_hold_and_values_stay_true_though_most_sequences_are_illegal(in_obs):
    env = OneLegal(in_obs)
    run = train(small("gcg", horizon=3, bootstrap=False), env, steps=3000)
    assert canter.evaluate(run.policy, env, episodes=20, deterministic=False).mean == 4
    value = (
        run.policy.value(np.ones((5, 1)), action_mask=np.eye(5, dtype=np.int8))
        if not in_obs
        else run.policy.value({"x": np.ones((5, 1)), "action_mask": np.eye(5, dtype=np.int8)})
    )
    # The state hides the time, so one, two and three steps pay 1, 1.675 and 2.08 on average.
    np.testing.assert_allclose(value, np.mean([1, 1.675, 2.08]), atol=0.15)


@slow
@pytest.mark.parametrize("settings", [{}, {"lattice": True}, {"prioritized": True}])
def test_it_learns_continuous_actions(settings):
    task = {"env_kwargs": {"continuous": True}}
    run = train(small("gcg", **settings), "ProbeMatch-v0", steps=4096, num_envs=4, **task)
    assert canter.evaluate(run.policy, "ProbeMatch-v0", **task).mean > 0.9


@slow
@pytest.mark.parametrize("actions", [Box(2, 4, (2,)), MultiDiscrete([2, 3])])
def test_an_export_plans_with_the_same_candidates(actions):
    assert_acts_alike(policy_of(GCG(hidden=(8,), collision=True), NUMBERS, actions))


@pytest.mark.parametrize(
    ("agent", "actions", "message"),
    [
        (GCG(lattice=True, horizon=16), Discrete(3), "43,046,721 sequences.*raise hold"),
        (GCG(), Box(0, np.inf, (1,)), "needs bounded actions"),
        (GCG(), Dict(a=Discrete(2), b=NUMBERS), "Use PPO"),
    ],
)
def test_what_it_cannot_do_is_refused(agent, actions, message):
    with pytest.raises(canter.SettingError, match=message):
        agent.check(canter.Spec(NUMBERS, actions))
