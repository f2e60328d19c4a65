import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from canter.envs.builtin import BUILTINS
from canter.envs.options import EnvOptions
from canter.envs.sources import open_env

TWINS = [
    ("CartPole-v1", {}),
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("CartPoleNoVelocity-v1", {}),
    ("Pendulum-v1", {}),
    ("Pendulum-v1", {"g": 3.0}),
    ("Acrobot-v1", {}),
    ("MountainCar-v0", {}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.01}),
]


def original(name, kwargs):
    make = BUILTINS[name].original
    return make(**kwargs) if make else gymnasium.make(name, **kwargs)


@pytest.mark.parametrize(("name", "kwargs"), TWINS)
def test_twins_match_gymnasium_step_for_step(name, kwargs):
    real, twin = original(name, kwargs), BUILTINS[name].maker(**kwargs)
    assert (twin.observation_space, twin.action_space) == (
        real.observation_space,
        real.action_space,
    )
    step, random, ends = jax.jit(twin.step), np.random.default_rng(0), 0
    real.reset(seed=0)
    real.action_space.seed(0)
    for _ in range(2000):
        before, action = jnp.array(real.unwrapped.state, float), real.action_space.sample()
        if (
            "CartPole" not in name and random.random() < 0.8
        ):  # pump energy, to reach walls and goals
            push = np.sign(before[-1])
            action = np.float32([push]) if action.shape else np.int64(push + 1)
        obs, reward, terminated, truncated, _ = real.step(action)
        _, out = step(before, action, None)
        np.testing.assert_allclose(out.obs, obs, rtol=1e-4, atol=1e-4)
        assert out.reward == pytest.approx(reward, rel=1e-4, abs=1e-4)
        assert out.terminated == terminated
        ends += terminated
        if terminated or truncated:
            real.reset()
    assert ends > 0 or name == "Pendulum-v1"


@pytest.mark.parametrize("name", dict(TWINS))
def test_twins_start_and_time_out_as_gymnasium_does(name):
    real, starts = original(name, {}), []
    for seed in range(500):
        real.reset(seed=seed)
        starts.append(np.array(real.unwrapped.state))
    states, _ = jax.vmap(BUILTINS[name].maker().reset)(jax.random.split(jax.random.key(0), 500))
    width = np.ptp(starts, axis=0) + 1e-6
    for share in (0, 0.5, 1):
        gap = np.quantile(states, share, axis=0) - np.quantile(starts, share, axis=0)
        assert (np.abs(gap) < 0.1 * width).all()
    assert BUILTINS[name].time_limit == real.spec.max_episode_steps


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("Platforms" in n)) for n in BUILTINS]
)
def test_builtins_are_ordinary_gymnasium_environments(name):
    check_env(gymnasium.make(f"canter/{name}").unwrapped, skip_render_check=True)
    envs = gymnasium.make_vec(f"canter/{name}", 3)
    assert envs.observation_space.contains(envs.reset(seed=0)[0])
    assert envs.observation_space.contains(envs.step(envs.action_space.sample())[0])


def test_the_vector_form_resets_in_the_step_after_the_time_limit():
    envs = gymnasium.make_vec("canter/ProbeEndless-v0", 2)
    envs.reset(seed=0)
    steps = [envs.step(np.zeros(2, int)) for _ in range(7)]
    assert [step[1][0] for step in steps] == [1, 1, 1, 1, 1, 0, 1]
    assert [step[3][0] for step in steps] == [0, 0, 0, 0, 1, 0, 0]


def test_an_argument_that_the_twin_lacks_goes_to_gymnasium():
    with open_env("CartPole-v1", EnvOptions(env_kwargs={"render_mode": "rgb_array"}), 1, 0) as envs:
        assert envs.call(0, "render_mode") == "rgb_array"
