import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

import canter
from canter.envs.puzzles import BitFlip
from tests.spy import SEEN, Spy, train
from tests.tasks import Anything, Reach
from tests.test_conformance import small


class Watcher(Spy):
    def act(self, model, obs, memory, key, clock):
        return canter.PPO.act(self, model, obs, memory, key, clock)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (BitFlip(6), {}),
        (Reach, {"workers": 1}),
        pytest.param(BitFlip(6), {"backend": "gymnasium"}, marks=pytest.mark.slow),
    ],
)
def test_goals_are_reached_ones_and_rewards_and_ends_follow_them(env, settings):
    SEEN.clear()
    train(Watcher(buffer=500), env, steps=600, num_envs=2, addons="her(normalize=no)", **settings)
    old, reached, goal, reward, ended, relabelled = (
        np.concatenate([pick(batch)[0] for batch in SEEN])
        for pick in (
            lambda b: b.obs["desired_goal"],
            lambda b: b.next_obs["achieved_goal"],
            lambda b: b.next_obs["desired_goal"],
            lambda b: b.reward,
            lambda b: b.terminated,
            lambda b: b.truncated,
        )
    )
    won = np.abs(reached - goal).max(1) < 0.1
    np.testing.assert_array_equal(old, goal)
    np.testing.assert_array_equal(reward, won - 1.0)
    np.testing.assert_array_equal(ended, won)
    assert 0.78 < relabelled.mean() < 0.88  # with those that a time limit ended
    assert 0.2 < won.mean() < 0.7


@pytest.mark.parametrize("addons", ["her", pytest.param(None, marks=pytest.mark.slow)])
def test_it_solves_bit_flipping_where_plain_dqn_fails(addons):
    agent = small("dqn", hidden=(128,), epsilon=0.2, buffer_size=50_000, updates_per_step=0.1)
    task = {"env_kwargs": {"bits": 12}}
    run = train(agent, "BitFlip-v0", addons=addons, steps=60_000, num_envs=8, **task)
    success = canter.evaluate(canter.load(run), "BitFlip-v0", **task).success_rate
    assert success > 0.9 if addons else success < 0.2


@pytest.mark.parametrize("name", ["td3", pytest.param("sac", marks=pytest.mark.slow)])
def test_in_a_trainer_with_continuous_actions(name):
    env, agent = Reach(), small(name, epsilon=0.2, hidden=(64, 64), prioritized=True)
    spaces = env.observation_space, env.action_space
    with pytest.raises(canter.SettingError, match="Pass goal_env=env"):
        canter.Trainer(agent, *spaces, addons="her", steps=9)
    trainer = canter.Trainer(agent, *spaces, addons="her", steps=5000, goal_env=env)
    obs, _ = env.reset(seed=0)
    for _ in range(5000):
        obs, reward, terminated, truncated, _ = env.step(trainer.act(obs))
        trainer.observe(reward, obs, terminated, truncated)
        trainer.learn()
        obs = env.reset()[0] if terminated or truncated else obs
    trainer.save("saved")
    policy = canter.load("saved")
    assert canter.evaluate(policy, Reach).success_rate > 0.8
    stats = policy.pure.stats["HER"]
    np.testing.assert_array_equal(stats["achieved_goal"].mean, stats["desired_goal"].mean)
    assert stats["observation"].count == 5000
    assert len(canter.export(policy, "policy.onnx")["inputs"]) == 3  # it checks itself as it goes


def test_the_built_in_task_is_a_gymnasium_goal_environment():
    env = gymnasium.make("canter/BitFlip-v0", bits=3).unwrapped
    goals = np.int8([[0, 1, 1], [1, 1, 1]])
    assert env.compute_reward(goals, goals[[0, 0]], [{}, {}]).tolist() == [0, -1]
    assert env.compute_terminated(goals[0], goals[0], {})


@pytest.mark.parametrize(
    ("method", "env", "settings", "message"),
    [
        ("dqn", "CartPole-v1", {"preset": False}, "needs a Dict observation with achieved_goal"),
        ("ppo", "BitFlip-v0", {}, "Use DQN, TD3 or SAC"),
        ("acer", "BitFlip-v0", {}, "Use DQN, TD3 or SAC"),
        ("td3", Reach, {"frame_stack": 2}, "Leave out frame_stack"),
        ("td3", Reach, {"addons": "her,normalize_obs"}, "normalises already"),
        ("dqn", TimeLimit(Anything(Reach().observation_space), 5), {}, "compute_reward"),
    ],
)
def test_mistakes(method, env, settings, message):
    with pytest.raises(canter.SettingError, match=message):
        train(method, env, **{"addons": "her", **settings})
