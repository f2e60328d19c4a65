"""Spaces, masks, memory, users' networks and critic keys, alone and together."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import TransformReward

import canter
from canter import DQN, PPO, SAC
from canter.agents.action_values import q_targets
from canter.core.policy import policy_shapes
from canter.core.trees import named
from tests.spy import Spy, fused_then_host, spy_on, train
from tests.tasks import Anything, OneLegal
from tests.test_conformance import small, state_of

OBSERVATIONS = Dict(
    image=Box(0, 255, (4, 4, 3), np.uint8),
    sensors=Box(-np.inf, np.inf, (2, 2), np.float64),
    nested=Tuple([Discrete(3, start=10**12), MultiBinary([2, 2]), Box(-5, 5, (), np.int64)]),
    dials=MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-2, 0]]),
)
CHOICES = Dict(a=Discrete(3, start=-1), b=Tuple([MultiBinary(2), MultiDiscrete([[2, 3], [4, 5]])]))
NUMBERS = Tuple([Box(10, 20, (2, 2), np.float64), Box(-3, 3, (), np.int32)])
ACTIONS = {
    "ppo": Dict(c=CHOICES, n=NUMBERS, u=Box(0, np.inf, (1,))),
    "dqn": CHOICES,
    "sac": NUMBERS,
}


@pytest.mark.parametrize("name", ACTIONS)
def test_nested_spaces_with_any_bounds_offset_and_dtype(name):
    env = Anything(OBSERVATIONS, ACTIONS[name])
    agent = small(name, activation="gelu", squash="softsign")
    run = train(agent, env, steps=128, frame_stack=2, addons=["normalize_obs"])
    assert len(env.actions) == 128
    assert canter.evaluate(canter.load(run), env, episodes=2).mean == 5


class Everything(canter.Env):
    """Shows a sign once, and pays two steps later for a legal action that matches it.

    The critic's key gives the sign away throughout. An illegal action makes the reward NaN.
    """

    def __init__(self, action_space):
        self.action_space = action_space
        self.masked = "pick" in action_space.spaces
        parts = {"cue": Discrete(3, start=-1), "secret": Box(-1, 1, (1,))}
        self.observation_space = Dict(
            parts | ({"action_mask": MultiBinary(4)} if self.masked else {})
        )

    def observe(self, state):
        key, sign, time = state
        mask = jnp.arange(4) // 2 == jax.random.bernoulli(key)
        return {"cue": sign * (time == 0), "secret": 1.0 * sign[None], "action_mask": mask}

    def reset(self, key):
        state = jax.random.split(key)[0], jax.random.rademacher(key), jnp.array(0)
        return state, self.observe(state)

    def step(self, state, action, key):
        _, sign, time = state
        signs = [jnp.clip(2 * action["push"][0], -1, 1)] if "push" in action else []
        signs += [action["pick"] % 2 * 2.0 - 1] if self.masked else []
        reward = (time == 2) * sign * sum(signs) / len(signs)
        if self.masked:
            reward = jnp.where(self.observe(state)["action_mask"][action["pick"]], reward, jnp.nan)
        state = key, sign, time + 1
        return state, canter.Step(self.observe(state), reward, time == 2)


class CueOnly(eqx.Module):
    mlp: eqx.nn.MLP
    order: jax.Array

    def __init__(self, shapes, key):
        self.mlp = eqx.nn.MLP(shapes["cue"][0], 8, 8, 1, lambda x: jnp.tanh(x), key=key)
        self.order = jnp.arange(8)[::-1]

    def __call__(self, obs):
        return self.mlp(obs["cue"])[self.order]


PICK, PUSH = {"pick": Discrete(4)}, {"push": Box(-1, 1, (1,))}


@fused_then_host
@pytest.mark.parametrize(
    ("name", "actions"),
    [("ppo", PICK | PUSH)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in (("dqn", PICK), ("sac", PUSH))],
)
def test_features_combine(name, actions, backend):
    env = Everything(Dict(actions))
    agent = small(name, memory="lstm", network=CueOnly, critic_keys=["secret"], squash="tanh")
    run = train(agent, env, backend=backend, steps=24_000, num_envs=4, addons=["normalize_obs"])
    assert canter.evaluate(canter.load(run), env, backend=backend).mean > 0.9
    assert canter.resume(run, env=env, steps=24_100, progress=False).steps > 24_100


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_only_the_critic_sees_its_keys(name):
    space = Dict(public=Box(-1, 1, (2,)), secret=Dict(a=Box(-1, 1, (1,))))
    policy = canter.Trainer(small(name, critic_keys="secret"), space, Box(-1, 1), steps=9).policy
    one, other = ({"public": [0.5, 0.1], "secret": {"a": [x]}} for x in (1, -1))
    assert policy(one) == policy(other) == policy({"public": [0.5, 0.1]})
    assert policy.value(one) != policy.value(other)


@pytest.mark.parametrize("in_obs", [True, False])
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_masks_hold_in_warm_up_exploration_evaluation_and_use(name, in_obs):
    env = OneLegal(in_obs)
    run = train(small(name), env, steps=256, frame_stack=1 if in_obs else 2)
    policy = canter.load(run)
    for deterministic in (True, False):
        assert canter.evaluate(policy, env, 20, deterministic=deterministic).mean == 4
    if not in_obs:
        assert policy(np.ones((2, 1)), action_mask=np.arange(5) == 4) == 2
        with pytest.raises(canter.EnvError, match="needs the action mask"):
            policy(np.ones((2, 1)))
        with pytest.raises(canter.EnvError, match="allows no action"):
            policy(np.ones((2, 1)), action_mask=np.zeros(5))


def test_a_mask_that_allows_nothing_on_a_live_step_is_an_error():
    env = OneLegal()
    env.mask = lambda: (np.arange(5) == env.legal) & (env.time < 2)
    with pytest.raises(canter.EnvError, match="step 2: the action mask allows no action"):
        train(small("ppo"), env)


def test_warm_up_actions_are_stored_as_the_environment_got_them():
    env = Anything(action_space=Box(10, 20, (1,)))
    stored = state_of(train(small("sac"), env, steps=128))["state.replay.steps.action.continuous"]
    np.testing.assert_allclose(15 + 5 * stored[:128, 0], env.actions, rtol=1e-6)
    assert np.min(env.actions[:64]) < 11 < 19 < np.max(env.actions[:64])


def test_stored_steps_do_not_depend_on_n_step():
    one, three = (
        state_of(train(small("dqn", n_step=n, warmup=999), Anything, steps=64)) for n in (1, 3)
    )
    for name in ("state.replay.frames.obs", "state.replay.steps.action.discrete"):
        np.testing.assert_array_equal(one[name], three[name])


HUGE = np.finfo(np.float32).max
HALF_OPEN = Box(np.float32([-1, -1, -np.inf]), np.float32([1, 1, np.inf]))


@pytest.mark.parametrize(
    ("agent", "space", "message"),
    [
        (DQN(), Box(-1, 1), "Use SAC or PPO"),
        (DQN(), Tuple([Discrete(2), Box(-1, 1)]), "Use PPO"),
        (DQN(), MultiBinary(13), "has 8192. Use PPO"),
        (SAC(), Discrete(2), "Use PPO or DQN"),
        (SAC(), HALF_OPEN, r"dimension 2 of the action space is \(-inf, inf\).*PPO"),
        (SAC(), Box(-HUGE, HUGE), "dimension 0"),
        (PPO(critic_keys=["obz"]), Discrete(2), "Did you mean 'obs'"),
        (PPO(critic_keys=["obs"]), Discrete(2), "hides every key"),
        (PPO(optimizer=optax.sgd(0.1), learning_rate=0.5), Discrete(2), "would be ignored"),
    ],
)
def test_what_a_method_cannot_do_is_refused_before_training(agent, space, message, tmp_path):
    env = Anything(action_space=space)
    with pytest.raises(canter.SettingError, match=message):
        train(agent, env)
    assert not env.actions
    assert not list(tmp_path.iterdir())


def test_unbounded_actions_suit_ppo_and_sac_with_a_range():
    env = Anything(action_space=HALF_OPEN)
    train(small("ppo"), env, steps=64)
    assert np.abs(env.actions)[:, 2].max() > 1
    env.actions.clear()
    canter.load(train(small("sac", action_range=(2, 7)), env, steps=96))
    assert 2 <= np.min(env.actions, 0)[2] < np.max(env.actions, 0)[2] <= 7


@pytest.mark.parametrize("backend", ["native", "gymnasium"])
def test_ppo_learns_from_the_probabilities_that_it_acted_with(backend):
    """With one gradient step a rollout, any drift in memory or statistics shows as KL."""

    class Checked(PPO):
        def loss(self, model, clock, batch, *rest):
            features, _ = model.actor.unroll(batch.obs, batch.memory[0, :, :64], batch.first)
            again = model.distribution(features, batch.obs).log_prob(batch.action)
            loss, metrics = super().loss(model, clock, batch, *rest)
            return loss, metrics | {"drift": jnp.abs(again - batch.extras["log_prob"]).max()}

    agent = Checked(
        memory="gru", rollout=24, sequence=8, epochs=1, minibatches=1, learning_rate=0.02
    )
    run = train(
        agent, "CartPole-v1", backend=backend, steps=2000, addons=["normalize_obs"], time_limit=20
    )
    assert max(row["drift"] for row in run.metrics) < 1e-5


@pytest.mark.parametrize(("double", "ahead"), [(True, 20.0), (False, 30.0)])
def test_dqn_targets_choose_among_legal_actions(double, ahead):
    spec = canter.Spec(Dict(action_mask=MultiBinary(3)), Discrete(3))
    agent = DQN(hidden=(), dueling=False, double=double, n_step=1, gamma=0.5)

    def constant(*values):
        model = jax.tree.map(jnp.zeros_like, agent.model(spec, jax.random.key(0)))
        return eqx.tree_at(lambda m: m.q.heads[0].layers[0].bias, model, jnp.array(values))

    obs, no = {"action_mask": jnp.array([[[False, True, True]]])}, jnp.zeros((1, 1), bool)
    batch = canter.Trajectory(
        obs, None, jnp.ones((1, 1)), obs, no, no, no, jnp.zeros((1, 1, 0)), {}
    )
    online, old = constant(9.0, 2.0, 1.0), constant(99.0, 20.0, 30.0)
    target = q_targets(agent, online if double else old, old, batch)
    assert target.item() == 1 + 0.5 * ahead


def test_sac_steers_its_entropy_to_the_target():
    agent = small("sac", learn_temperature=True, temperature=0.3, target_entropy=-1.5)
    run = train(agent, "ProbeMatch-v0", env_kwargs={"continuous": True}, steps=8000)
    assert run.metrics[-1]["entropy"] == pytest.approx(-1.5, abs=0.3)


def test_an_optimizer_of_the_users_own_is_not_needed_to_load_a_policy():
    run = train(small("ppo", optimizer=partial(optax.lion, b1=0.8)), "ProbeMatch-v0", steps=2000)
    assert canter.evaluate(canter.load(run), "ProbeMatch-v0").mean > 0.9
    with pytest.raises(canter.SettingError, match=r"Pass it again in Python, as optimizer="):
        canter.resume(run, steps=3000)


def test_add_ons_warm_up_before_the_method_learns():
    seen, run = spy_on(Anything(Box(999, 1001, (2,))), addons=["normalize_obs(warmup=30)"])
    assert len(seen.reward) == 30
    assert np.abs(seen.obs["obs"]).max() < 3
    assert run.policy.pure.stats["NormalizeObs"]["obs"].count == 60


def test_updates_per_step_may_be_any_fraction():
    class Counting(Spy):
        def schedule(self, lanes):
            return canter.Schedule(1, 100, updates_per_step=0.3, warmup=101)

    run = train(Counting(), "ProbeMatch-v0", steps=1100, num_envs=1, log_every=1100)
    assert state_of(run)["state.learner"] == 300


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_ppo_learns_values_of_any_size(scale):
    def value(scale_values):
        wrappers = [partial(TransformReward, func=lambda reward: scale * reward)]
        agent = small("ppo", scale_values=scale_values)
        return train(agent, "ProbeDelay-v0", wrappers=wrappers, steps=2048).policy.value([1, 0])

    assert value(True) == pytest.approx(0.9 * scale, rel=0.05)
    assert scale < 1 or value(False) < 0.1 * scale


def test_weights_keep_the_order_that_stored_flat_optimisers_have():
    spec = canter.Spec(Box(-1, 1), Box(-1, 1))
    names = named(policy_shapes(PPO(hidden=()), (), spec).model)
    assert [name.split(".")[0] for name in names] == [*["actor"] * 2, *["critic"] * 2, "log_std"]
