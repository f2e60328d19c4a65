"""Every kind of environment must show a method the same, real transitions."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformReward

import canter
from tests.spy import Spy, spy_on, train
from tests.tasks import Counter, OneLegal


class JaxCounter(canter.Env):
    observation_space, action_space = Box(0, 1000, (1,)), Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, state, action, key):
        return state + 1, canter.Step(state + 1, state[0] + 1, truncated=state[0] == 2)


def vector(mode, *makers):
    return SyncVectorEnv(makers or [Counter] * 2, autoreset_mode=mode)


KINDS = {
    "fused": lambda: (JaxCounter(), {"num_envs": 2}),
    "function": lambda: (Counter, {"num_envs": 2}),
    "workers": lambda: (Counter, {"num_envs": 2, "workers": 2}),
    **{mode.value: lambda mode=mode: (vector(mode), {}) for mode in AutoresetMode},
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_transitions_under_every_convention(kind):
    env, options = KINDS[kind]()
    seen, run = spy_on(env, addons=["normalize_reward(clip=1e9)"], **options)
    counts = np.tile([0, 1, 2], 10)[:, None] * np.ones(2)
    np.testing.assert_array_equal(seen.obs["obs"][..., 0], counts)
    np.testing.assert_array_equal(seen.extras["saw"][..., 0], counts)  # never a final observation
    np.testing.assert_array_equal(seen.next_obs["obs"][..., 0], counts + 1)
    np.testing.assert_array_equal(seen.truncated, counts == 2)
    np.testing.assert_array_equal(seen.first, counts == 0)
    assert not seen.terminated.any()
    row = run.metrics[-1]
    assert (run.steps, row["episodes"], row["length_mean"]) == (60, 20, 3)
    assert row["return_min"] == row["return_max"] == 6
    scaler = run.policy.pure.stats["NormalizeReward"]
    assert scaler.count == 60
    assert scaler.variance == pytest.approx(np.var([1, 2.99, 0.99 * 2.99 + 3]), rel=1e-4)
    score = canter.evaluate(run.policy, env, episodes=5, **options)
    assert (score.returns.tolist(), score.lengths.tolist()) == ([6] * 5, [3] * 5)


def test_a_mode_written_into_shared_metadata_is_not_believed():
    same, later = vector(AutoresetMode.SAME_STEP), vector(AutoresetMode.NEXT_STEP)
    same.metadata = later.metadata
    for envs in (same, later):
        seen, _ = spy_on(envs)
        np.testing.assert_array_equal(seen.next_obs["obs"], seen.obs["obs"] + 1)


@pytest.mark.parametrize("buffer", [None, 1000])
def test_lanes_that_drift_apart_still_give_only_real_steps(buffer):
    envs = vector(AutoresetMode.NEXT_STEP, partial(Counter, 1), partial(Counter, 7, True))
    seen, run = spy_on(envs, Spy(buffer=buffer), steps=1200)
    np.testing.assert_array_equal(seen.next_obs["obs"], seen.obs["obs"] + 1)
    np.testing.assert_array_equal(seen.reward, seen.next_obs["obs"][..., 0])
    np.testing.assert_array_equal(seen.terminated, seen.reward == 7)
    assert {run.metrics[-1]["return_min"], run.metrics[-1]["return_max"]} == {1, 28}
    assert run.metrics[-1]["dropped_steps"] > 0


@pytest.mark.parametrize("mode", AutoresetMode)
def test_async_vector_envs_with_masks_from_a_method(mode):
    envs = AsyncVectorEnv([partial(OneLegal, False)] * 2, autoreset_mode=mode, context="spawn")
    try:
        run = train(canter.PPO(rollout=8, epochs=1), envs, steps=64)
        assert canter.evaluate(run.policy, envs, episodes=4).mean == 4
    finally:
        envs.close()


@pytest.mark.parametrize("buffer", [None, 100])
@pytest.mark.parametrize("env", [JaxCounter(), Counter], ids=["fused", "host"])
def test_frame_stack_and_time_limit(env, buffer):
    seen, run = spy_on(env, Spy(buffer=buffer), num_envs=1, frame_stack=3, time_limit=2)
    pairs = np.concatenate([seen.obs["obs"], seen.next_obs["obs"]], axis=2).reshape(-1, 6)
    assert np.unique(pairs, axis=0).tolist() == [[0, 0, 0, 0, 0, 1], [0, 0, 1, 0, 1, 2]]
    np.testing.assert_array_equal(seen.truncated, seen.reward == 2)
    assert canter.evaluate(run.policy, env, episodes=2).mean == 6  # stacked for it, with no limit


def test_keyword_arguments_and_wrappers_reach_the_simulator():
    doubled = partial(TransformReward, func=lambda reward: 2 * reward)
    _, run = spy_on(Counter, env_kwargs={"length": 2}, wrappers=[doubled])
    assert run.metrics[-1]["return_mean"] == 6


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("nowhere:make", {}, "Cannot import nowhere"),
        ("tests.tasks:Countr", {}, "Did you mean 'Counter'"),
        ("CartPole-v1", {"env_kwargs": {"length": 1}}, "Check env_kwargs"),
        (Counter, {"env_kwargs": {"size": 1}}, "Check env_kwargs"),
        (Counter, {"backend": "native"}, "needs a JAX environment"),
        (Counter(), {"num_envs": 2}, "pass a function"),
        (lambda: None, {}, "is a NoneType"),
        (vector(AutoresetMode.DISABLED), {"num_envs": 3}, "ready-made batch of 2"),
        (vector(AutoresetMode.DISABLED), {"frame_stack": 3}, "ready-made batch of 2"),
    ],
)
def test_an_environment_that_cannot_be_made_is_explained(env, options, message):
    with pytest.raises(canter.SettingError, match=message):
        train("ppo", env, **options)
