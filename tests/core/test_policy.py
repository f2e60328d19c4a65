import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import canter


def untrained(agent):
    return canter.Trainer(agent, Box(-1, 1, (3,)), Discrete(4, start=10)).policy


def test_greedy_repeats_and_sampled_varies():
    policy, obs = untrained(canter.PPO()), np.ones((200, 3))
    assert len(set(policy(obs))) == 1
    assert set(policy(obs, deterministic=False)) == {10, 11, 12, 13}
    assert isinstance(policy([0, 0, 1]), np.int64)
    assert isinstance(policy.value([0, 0, 1]), float)


@pytest.mark.parametrize("obs", [np.ones(4), np.ones((2, 2, 3)), [np.nan, 0, 0], "abc", None])
def test_a_wrong_observation_is_refused(obs):
    with pytest.raises(canter.EnvError, match="cannot use this input"):
        untrained(canter.PPO())(obs)


def test_memory_is_explicit_and_batches():
    policy = untrained(canter.PPO(memory="lstm"))
    obs = np.random.default_rng(0).uniform(-1, 1, (2, 3))
    with pytest.raises(canter.SettingError, match=r"policy\.step"):
        policy(obs)
    _, memories = policy.step(obs, policy.step(obs, None)[1])
    _, memory = policy.step(obs[1], policy.step(obs[1], None)[1])
    np.testing.assert_allclose(memories[1], memory, atol=1e-6)
    assert policy.value(obs[1], memory) != policy.value(obs[1])
    with pytest.raises(canter.SettingError, match="memory has shape"):
        policy.step(obs[0], memories)
