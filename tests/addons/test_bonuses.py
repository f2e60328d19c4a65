import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import canter
from canter.addons.bonus import Steps
from canter.addons.visits import Census
from canter.catalogue import ADDONS
from canter.core.hashing import mix
from canter.envs.probes import Endless
from canter.ops.statistics import Moments
from tests.spy import fused_then_host, spy_on, train, weights
from tests.test_conformance import small, state_of

ON_NUMBERS = ["rnd", "forward", "disagreement", "vdm", "ex2"]
FEATURES = ["inverse", "vae", "raw"]
CLOCK = canter.Clock(0.0, 1.0)
NUMBERS = canter.Spec(Box(-9, 9, (2,)), Discrete(2))
CAMERA = Box(0, 255, (12, 20, 3), np.uint8)


def slow_but(cases, *usual):
    return [pytest.param(case, marks=[pytest.mark.slow] * (case not in usual)) for case in cases]


def bonus(name, **settings):
    return (
        canter.Forward(features=name, **settings) if name in FEATURES else ADDONS[name](**settings)
    )


def batch_of(spec, obs, next_obs, **fields):
    lead = next(iter(obs.values())).shape[:2]
    flags = np.zeros(lead, bool)
    blank = spec.actions.zeros(*lead), np.zeros(lead, np.float32)
    return canter.Trajectory(obs, *blank, next_obs, flags, flags, flags, (), {})._replace(**fields)


def paid_after_training(addon, spec, usual, probe, updates):
    """The reward of each step of `probe`, after learning from batches made by `usual(key)`."""

    def learn(carry, key):
        return addon.learn_from(carry, usual(key), key, CLOCK)[0], None

    @jax.jit
    def run(key):
        carry = jax.lax.scan(
            learn, addon.first_carry(spec, 1, key), jax.random.split(key, updates)
        )[0]
        return addon.learn_from(carry, probe, key, CLOCK)[1]

    return np.asarray(run(jax.random.key(0)))


@pytest.mark.parametrize("name", slow_but([*ON_NUMBERS, *FEATURES], "vdm", "ex2"))
def test_new_states_pay_more_than_familiar_ones(name):
    def walk(places, key):
        right = jax.random.bernoulli(key, shape=(*places.shape[:2], 1))
        after = places + jnp.where(right, 0.2, -0.2) * np.array([1, -1])
        action = canter.Action(right.astype(jnp.int32), jnp.zeros((*right.shape[:2], 0)))
        return batch_of(NUMBERS, {"obs": places}, {"obs": after}, action=action)

    def usual(key):
        return walk(jax.random.uniform(key, (8, 16, 2), minval=-1), jax.random.fold_in(key, 1))

    places = np.random.default_rng(0).uniform(-1, 1, (8, 16, 2)).astype(np.float32)
    places[:, :4] += 3
    addon = bonus(name, value_head=False, intrinsic_weight=1)
    paid = paid_after_training(addon, NUMBERS, usual, walk(places, jax.random.key(1)), 600)
    assert np.median(paid[:, :4]) > np.quantile(paid[:, 4:], 0.9)


@pytest.mark.parametrize("name", slow_but([*ON_NUMBERS, *FEATURES, "ficm"], "rnd"))
def test_new_pictures_pay_more_than_familiar_ones(name):
    spec = canter.Spec(CAMERA, Discrete(2))
    blocks = np.random.default_rng(0).integers(256, size=(2, 16, 2, 4, 7, 3), dtype=np.uint8)
    scenes = blocks.repeat(3, 3).repeat(3, 4)
    seen = scenes[:, :, 0, :, :-1], scenes[:, :, 0, :, 1:]
    new = scenes[:, :, 1, :, :-1], scenes[:, ::-1, 1, :, 1:]
    usual = batch_of(spec, *({"obs": x} for x in seen))
    probe = batch_of(
        spec, *({"obs": np.hstack([x, y[:, :4]])} for x, y in zip(seen, new, strict=True))
    )
    addon = bonus(name, value_head=False, intrinsic_weight=1)
    paid = paid_after_training(addon, spec, lambda key: usual, probe, 300)
    assert np.median(paid[:, 16:]) > np.quantile(paid[:, :16], 0.9)


def test_models_come_to_agree_on_noise_that_none_can_predict():
    spec = canter.Spec(Dict(room=Discrete(3), screen=Box(-1, 1, (4,))), Discrete(2))

    def visits(rooms, key):
        """Room 1 shows noise."""
        noise = jax.random.uniform(key, (*rooms.shape, 4), minval=-1) * (rooms == 1)[..., None]
        return batch_of(
            spec, {"room": rooms, "screen": 0 * noise}, {"room": rooms, "screen": noise}
        )

    rooms, probe = np.arange(128).reshape(8, 16) % 2, np.arange(120).reshape(8, 15) % 3
    noisy, new = {}, {}
    for name in ("forward", "disagreement"):
        addon = bonus(name, value_head=False, episodic=True, intrinsic_weight=1)
        how = lambda key: visits(rooms, key), visits(probe, jax.random.key(1)), 600
        paid = paid_after_training(addon, spec, *how)
        noisy[name], new[name] = paid[probe == 1].mean(), paid[probe == 2].mean()
    assert noisy["disagreement"] < 0.05 * new["disagreement"]
    assert noisy["forward"] > 0.5 * new["forward"]


@pytest.mark.parametrize("episodic", [False, True])
def test_the_bonus_has_its_own_discount_and_its_own_view_of_episodes(episodic):
    """The critic is the identity. The second step terminates, and episodes start at 7."""
    addon, critic = canter.RND(gamma=0.5, episodic=episodic), lambda code: code
    code, after = np.array([[1.0], [2], [7]]), np.array([[2.0], [100], [8]])
    ends = np.array([[False], [True], [False]])
    batch = batch_of(NUMBERS, {"": ends}, {}, terminated=ends, first=np.roll(ends, 1))
    steps = Steps({}, {}, code, after, None, None)
    paid, target = addon.judged(critic, steps, np.array([7.0]), batch._replace(reward=ends + 1.0))
    onward = 0 if episodic else 3.5
    np.testing.assert_allclose(paid[:, 0], [1 + 1 - 1, 2 + onward - 2, 1 + 4 - 7])
    np.testing.assert_allclose(target[1:, 0], [2 + onward, 1 + 4])


@pytest.mark.parametrize("episodic", [False, True])
def test_scaling_gives_the_discounted_sum_unit_deviation_in_any_unit(episodic):
    addon = canter.RND(gamma=0.9, episodic=episodic)
    surprise = np.random.default_rng(0).exponential(size=(512, 4)).astype(np.float32)
    found = [addon.scaled(Moments.empty(), unit * surprise)[1] for unit in (1e-6, 1e4)]
    np.testing.assert_allclose(*found, rtol=1e-3, atol=1e-5)
    decay = np.tril(0.9 ** np.abs(np.subtract.outer(*[np.arange(512)] * 2)))
    assert (decay @ found[0]).std() == pytest.approx(1, abs=1e-3)


def test_either_weight_may_be_zero_and_scores_stay_true():
    class Paying(Endless):
        def step(self, state, action, key):
            return state, canter.Step(jax.random.uniform(key, (2,)), 3.0)

    def seen(**weights):
        batch, run = spy_on(Paying(), num_envs=2, time_limit=5, addons=[canter.RND(**weights)])
        assert run.metrics[-1]["return_mean"] == 15
        return batch.reward, run

    assert (seen(intrinsic_weight=0, extrinsic_weight=2)[0] == 6).all()
    curious, run = seen(intrinsic_weight=1, extrinsic_weight=0)
    assert abs(curious.mean()) < 0.1 < curious.std()
    with pytest.raises(canter.SettingError, match="no true reward"):
        run.policy.value(np.ones(2))


@pytest.mark.parametrize("count", [1, 1000, 500_000])
def test_the_census_counts_each_state_once(count):
    census, hashes = Census.empty(()), mix(jnp.arange(count))
    for batch in (jnp.tile(hashes[: count // 2 + 1], 2), hashes, hashes[::-1]):
        census = census.add(batch)
    assert census.distinct == pytest.approx(count, rel=0.01)


@fused_then_host
def test_rooms_are_counted_by_a_key_or_from_info(backend):
    class Hall(Endless):
        observation_space = Dict(step=Discrete(6), room=Box(0, 9, ()))

        def __init__(self):
            self.action_space = Discrete(2)

        def reset(self, key):
            return 0, {"step": 0, "room": 0.0}

        def step(self, state, action, key):
            obs = {"step": state + 1, "room": state // 2 + 0.001 * state}
            return state + 1, canter.Step(obs, 0.0, state == 4, info={"wing": state // 3})

    for settings, count in [({}, 5), ({"count_keys": ("room",)}, 3), ({"count_info": "wing"}, 2)]:
        how = {
            "steps": 64,
            "num_envs": 2,
            "backend": backend,
            "addons": [canter.Visits(**settings)],
        }
        assert train(small("a2c"), Hall(), **how).metrics[-1]["visited"] == count


def chain_score(method, addons, **settings):
    task = {"env_kwargs": {"length": 32}}
    run = train(method, "Chain-v0", addons=addons, **task, **settings)
    return canter.evaluate(run.policy, "Chain-v0", 1, **task).mean


@pytest.mark.parametrize("name", slow_but([*ON_NUMBERS, None], "rnd"))
def test_ppo_crosses_a_chain_only_with_a_bonus(name):
    assert chain_score("ppo", [name] if name else [], steps=80_000) == bool(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rnd", None])
def test_so_does_dqn(name):
    assert chain_score("dqn", [name] if name else [], steps=60_000) == bool(name)


@pytest.mark.parametrize("method", slow_but(["ppo", "dqn", "sac", "impala", "pqn"], "dqn"))
def test_runners_agree_and_a_resumed_run_equals_the_unbroken_one(method):
    class Drifting(Endless):
        def reset(self, key):
            return jnp.zeros(2), jnp.zeros(2)

        def step(self, state, action, key):
            state += jnp.array([0.1, self.matches(action, 1.0)])
            return state, canter.Step(state, 0.0)

    task, agent = Drifting(continuous=method == "sac"), small(method, optimizer="momentum")
    how = {"time_limit": 5, "num_envs": 1, "addons": ["rnd(intrinsic_weight=1)"]}
    agent = agent.replace(learning_rate=1e-3, **{"epsilon": 0.5} if "q" in method else {})
    whole = train(agent, task, steps=160, **how)
    host = train(agent, task, steps=160, backend="gymnasium", **how)
    np.testing.assert_allclose(weights(whole.policy), weights(host.policy), atol=1e-4)
    half = train(agent, task, steps=96, **how)
    assert np.abs(weights(half.policy) - weights(whole.policy)).max() > 1e-4
    resumed = canter.resume(half, env=task, steps=160, progress=False)
    for (key, x), y in zip(state_of(whole).items(), state_of(resumed).values(), strict=True):
        assert x.tobytes() == y.tobytes(), key
    assert not any("curiosity" in name for name in state_of(whole) if "policy" in name)


@pytest.mark.parametrize(
    ("method", "addon", "complaint"),
    [
        ("ppo", "ficm", "one image"),
        ("a3c", "rnd", "keeps them apart"),
        ("es", "forward", "keeps them apart"),
        ("ppo", "rnd(keys=depth)", "observation key"),
    ],
)
def test_what_cannot_work_is_refused(method, addon, complaint):
    with pytest.raises(canter.SettingError, match=complaint):
        train(method, "CartPole-v1", addons=[addon])


def test_a_wide_gaussian_is_not_paid_to_grow_wider():
    spec, log_prob = canter.Spec(Box(-9, 9, (2,)), Box(-1, 1, (1,))), [[0.0, -0.5, -1, -30]]
    obs = {"obs": np.zeros((1, 4, 2), np.float32)}
    batch = batch_of(spec, obs, obs, extras={"log_prob": np.array(log_prob)})
    addon = canter.RND(value_head=False, episodic=True)
    ((likely, less, unlikely, remote),) = paid_after_training(
        addon, spec, lambda _: batch, batch, 0
    )
    assert likely < less < unlikely == remote
