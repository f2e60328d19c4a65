import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import canter
from canter.analysis import evaluation
from canter.analysis.statistics import mean_of, share_of
from tests.tasks import Counter

SPACES = Box(0, 1000, (1,)), Discrete(2)


@pytest.fixture(scope="module")
def policy():
    return canter.Trainer(canter.PPO(), *SPACES).policy


class Lottery(Counter):
    """An episode has 1 step or 9, equally often, and pays 1 a step."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.choice([1, 9])
        return result

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 1.0, *rest


class JaxLottery(canter.Env):
    observation_space, action_space = SPACES

    def reset(self, key):
        return 1 + 8 * jax.random.bernoulli(key), jnp.zeros(1)

    def step(self, state, action, key):
        return state - 1, canter.Step(jnp.zeros(1), 1.0, state == 1)


@pytest.mark.parametrize("env", [Lottery, JaxLottery])
def test_short_episodes_are_not_favoured(policy, env):
    """Taking the first 1,100 to finish, of 550 at a time, would give about 2."""
    score = canter.evaluate(policy, env, episodes=1100, num_envs=550, workers=0)
    assert score.episodes == 1100
    assert score.mean == pytest.approx(5, abs=0.4)
    np.testing.assert_array_equal(score.returns, score.lengths)


@pytest.mark.parametrize("env", [Lottery, JaxLottery])
def test_a_seed_fixes_the_episodes(policy, env):
    one, same, other = (
        canter.evaluate(policy, env, 30, seed).returns.tolist() for seed in (1, 1, 2)
    )
    assert one == same != other


def test_the_interval_covers_the_mean_95_times_in_100():
    samples = np.random.default_rng(0).normal(size=(2000, 5))
    covered = [low < 0 < high for _, low, high in map(mean_of, samples)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)
    assert mean_of(np.ones(1)).interval == (-np.inf, np.inf)


def test_a_score_says_how_the_policy_acted(policy):
    assert "greedy" in str(canter.evaluate(policy, Counter, 2))
    assert "sampled" in str(canter.evaluate(policy, Counter, 2, deterministic=False))


def test_an_endless_episode_or_another_task_is_refused(policy, monkeypatch):
    monkeypatch.setattr(evaluation, "LONGEST", 5)
    for env in (Lottery, JaxLottery):
        with pytest.raises(canter.EnvError, match="Set a time_limit"):
            canter.evaluate(policy, env)
    with pytest.raises(canter.SettingError, match="spaces that it was trained on"):
        canter.evaluate(policy, "CartPole-v1")


def test_wilsons_interval():
    assert share_of(np.arange(100) < 50).interval == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert share_of(np.ones(20)) == pytest.approx((1, 0.8389, 1), abs=1e-4)


class Race(canter.Env):
    """Lasts 1 or 30 steps, and only the long episodes succeed."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(2)
    costly_reset = True

    def reset(self, key):
        long = jax.random.bernoulli(key)
        return (long, 1 + 29 * long), np.zeros(2)

    def step(self, state, action, key):
        long, left = state[0], state[1] - 1
        return (long, left), canter.Step(np.zeros(2), 1.0, left == 0, info={"success": long})


@pytest.mark.parametrize("backend", ["native", "gymnasium"])
def test_success_is_read_from_info_and_short_episodes_are_not_favoured(backend):
    policy = canter.Trainer("ppo", Race.observation_space, Race.action_space).policy
    score = canter.evaluate(policy, Race(), 300, backend=backend)
    np.testing.assert_array_equal(score.lengths, 1 + 29 * score.successes)
    assert score.episodes == 300 and score.success_rate == pytest.approx(0.5, abs=0.08)
    assert score.train is None and f"success {score.success_rate:.1%}" in str(score)
