import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import canter
from canter.envs.as_gymnasium import Single
from canter.nets.layers import Stack
from tests.spy import Spy, fused_then_host, spy_on, train
from tests.test_conformance import learn, score, small


class Clockwork(canter.Env):
    """It shows two random numbers. Its info has their sum and their product."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def reset(self, key):
        return (), jax.random.uniform(key, (2,), minval=-1)

    def step(self, state, action, key):
        obs = self.reset(key)[1]
        return (), canter.Step(obs, 0.0, info={"facts": jnp.stack([obs.sum(), obs.prod()])})


FACTS = canter.Predict(key="facts", size=2)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"backend": "gymnasium", "agent": Spy(buffer=100)},
        pytest.param({"workers": 2, "lockstep": False}, marks=pytest.mark.slow),
    ],
)
def test_each_target_comes_with_the_observation_that_it_tells_of(how):
    batch, _ = spy_on(Clockwork(), time_limit=4, num_envs=2, addons=[FACTS], **how)
    obs, known = batch.obs["obs"], ~batch.first
    expected = np.stack([obs.sum(-1), obs.prod(-1)], -1)
    np.testing.assert_allclose(batch.extras["$info.facts"][known], expected[known], atol=1e-6)
    assert not batch.obs["$share"][batch.first].any()
    assert batch.obs["$share"].any()


@pytest.mark.parametrize("method", ["ppo", pytest.param("dqn", marks=pytest.mark.slow)])
def test_the_head_learns_unless_it_has_no_weight_and_the_policy_loads(method):
    def error(weight):
        addon, agent = FACTS.replace(weight=weight), small(method, memory="gru")
        run = train(agent, Clockwork(), steps=4096, num_envs=4, time_limit=50, addons=[addon])
        assert canter.load(run.path).step(np.zeros(2))[0] in (0, 1)
        return run.metrics[-1]["predict_error"]

    assert error(1.0) < 0.1
    assert error(1e-30) > 0.8


@fused_then_host
def test_a_wrong_size_is_refused(backend):
    with pytest.raises(canter.EnvError, match="3 under 'facts'"):
        spy_on(Clockwork(), backend=backend, addons=[FACTS.replace(size=3)])


def test_a_trainer_is_given_the_info():
    env = Single(Clockwork())
    trainer = canter.Trainer(
        small("a2c"), env.observation_space, env.action_space, addons=[FACTS], steps=16
    )
    obs, _ = env.reset(seed=0)
    for _ in range(16):
        obs, reward, *flags, info = env.step(trainer.act(obs))
        with pytest.raises(canter.EnvError, match="facts"):
            trainer.observe(reward, obs, *flags)
        trainer.observe(reward, obs, *flags, info)
    assert 0 < trainer.learn()["predict_error"] != 1


@pytest.mark.parametrize("method", ["trpo", "acktr", "es", "linucb"])
def test_methods_that_descend_no_loss_refuse_it(method):
    with pytest.raises(canter.SettingError, match="predict"):
        train(method, Clockwork(), addons=[FACTS])


def test_a_stack_unrolls_as_it_steps():
    stack, random = Stack("lstm", 3, 4, 2, jax.random.key(0)), np.random.default_rng(0)
    x, memory = random.normal(size=(5, 2, 3)), random.normal(size=(2, stack.memory_size))
    first = random.random((5, 2)) < 0.3
    outputs, memories = stack.unroll(x, memory, first)
    for time in range(5):
        output, memory = stack(x[time], np.where(first[time, :, None], 0, memory))
        np.testing.assert_allclose(output, outputs[time], atol=1e-5)
        np.testing.assert_allclose(memory, memories[time], atol=1e-5)
    assert memory.shape == (2, 16)


@pytest.mark.slow
def test_stacked_lstms_remember_and_export():
    agent = small("ppo", memory="lstm", memory_layers=2)
    policy = learn("ppo", "Recall", agent=agent, steps=8192).policy
    assert score("ppo", policy, "Recall").mean > 0.9
    assert canter.export(policy, "stack.onnx")["largest_difference"] < 1e-4


@pytest.mark.parametrize("on_host", [False, True])
def test_show_last_adds_the_action_and_the_reward(on_host):
    class Paying(Clockwork):
        action_space = Dict(gear=MultiDiscrete([2, 3], start=[1, 0]), push=Box(-5, 5, (1,)))

        def step(self, state, action, key):
            return (), canter.Step(jnp.zeros(2), 2 * action["push"][0])

    env = canter.ShowLast()(Single(Paying())) if on_host else Single(canter.ShowLast()(Paying()))
    action = {"gear": np.array([2, 0]), "push": np.array([4], np.float32)}
    for _ in range(2):
        obs, _ = env.reset(seed=0)
        assert not obs["last_action"].any()
        assert obs["last_reward"] == 0
        obs = env.step(action)[0]
        assert obs["last_action"].tolist() == [0, 1, 1, 0, 0, 4]
        assert obs["last_reward"] == 8
        assert obs in env.observation_space


@pytest.mark.slow
def test_the_last_reward_lets_memory_find_the_better_arm():
    class Arms(canter.Env):
        observation_space, action_space = Box(0, 1), Discrete(2)

        def reset(self, key):
            return jax.random.randint(key, (), 0, 2), jnp.zeros(1)

        def step(self, state, action, key):
            return state, canter.Step(jnp.zeros(1), action == state)

    def mean(wrappers):
        how = {"time_limit": 8, "wrappers": wrappers}
        run = train(small("ppo", memory="lstm"), Arms(), steps=8192, num_envs=4, **how)
        return canter.evaluate(run.policy, Arms(), 200, **how).mean

    assert mean(["show_last"]) > 7
    assert mean([]) < 5
