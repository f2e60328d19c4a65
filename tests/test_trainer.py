import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import canter
from tests.spy import SEEN, Spy, train, weights
from tests.test_conformance import small

SPACES = Box(0, 1000, (1,)), Discrete(2)


def feed(trainer, steps, start=0, learn=True):
    for time in range(start, start + steps):
        trainer.act([time % 5])
        trainer.observe(1.0, [time % 5 + 1], time % 5 == 4, False)
        metrics = trainer.learn() if learn else {}
    return metrics


def test_learn_runs_only_what_is_due():
    trainer = canter.Trainer(canter.DQN(warmup=8, hidden=(4,)), *SPACES)
    assert feed(trainer, 7) == {}
    metrics = feed(trainer, 1, 7)
    assert (metrics["steps"], metrics["return_mean"]) == (8, 5)
    assert {"epsilon", "learning_rate", "q_loss"} < metrics.keys()
    assert trainer.learn() == {}


def test_batches_reused_arrays_and_unflagged_resets():
    SEEN.clear()
    trainer, obs = canter.Trainer(Spy(), *SPACES, num_envs=2), np.zeros((2, 1), np.float32)
    for time in range(12):
        obs[1] *= time != 4  # the user resets one environment without saying so
        assert trainer.act(obs).shape == (2,)
        obs += 1
        trainer.observe([1, 1], obs, [False, False], [False, False])
    trainer.learn()
    assert len(SEEN) == 2
    np.testing.assert_array_equal(SEEN[0].obs["obs"][..., 0].T, [range(6), [0, 1, 2, 3, 0, 1]])
    np.testing.assert_array_equal(np.argwhere(SEEN[0].first), [[0, 0], [0, 1], [4, 1]])


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_saving_loses_nothing_not_even_half_a_rollout(name):
    agent = small(name, memory="gru", warmup=16)
    whole, cut = (canter.Trainer(agent, *SPACES, steps=100, addons="normalize_obs") for _ in "ab")
    feed(whole, 80)
    feed(cut, 35)
    cut.save("saved")
    loaded = canter.Trainer.load("saved")
    feed(loaded, 45, 35)
    np.testing.assert_array_equal(weights(loaded.policy), weights(whole.policy))
    loaded.save("saved")
    np.testing.assert_array_equal(weights(canter.load("saved")), weights(whole.policy))
    for other in (whole, cut):  # another trainer, and an older self
        with pytest.raises(canter.StorageError, match="never overwritten"):
            other.save("saved")


def test_a_trainer_can_take_over_from_a_run():
    run = train(small("dqn"), "CartPole-v1", steps=128)
    trainer = canter.Trainer.load(run)
    assert trainer.steps == 128
    np.testing.assert_array_equal(weights(trainer.policy), weights(run.policy))


def test_a_policy_that_was_taken_stays_as_it_was():
    trainer = canter.Trainer(canter.PPO(rollout=8), *SPACES)
    policy = trainer.policy
    before = weights(policy)
    feed(trainer, 8)
    np.testing.assert_array_equal(weights(policy), before)
    assert not np.array_equal(weights(trainer.policy), before)


def test_misuse_is_explained_and_spoils_nothing():
    with pytest.raises(canter.SettingError, match="Pass steps="):
        canter.Trainer(canter.PPO(learning_rate=canter.Linear(1e-3)), *SPACES)
    with pytest.raises(canter.SettingError, match="leaves it to your loop"):
        canter.Trainer("ppo", *SPACES, frame_stack=2)
    trainer = canter.Trainer(canter.PPO(rollout=8), *SPACES)
    with pytest.raises(canter.SettingError, match=r"Call act\(obs\) first"):
        trainer.observe(0, [0], False, False)
    trainer.act([0])
    with pytest.raises(canter.EnvError, match="step 1: the reward is NaN"):
        trainer.observe(np.nan, [1], False, False)
    assert np.isfinite(feed(trainer, 8)["value_loss"])
