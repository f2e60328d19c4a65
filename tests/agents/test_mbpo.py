import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import canter
from canter import MBPO, SAC
from canter.core.actions import Action
from canter.core.curves import Clock
from canter.core.types import Trajectory
from canter.nets.ensemble import Ensemble
from canter.ops.gradient import Optimizer
from tests.spy import train
from tests.test_conformance import small

KEY, CLOCK, PUSH = jax.random.key(0), Clock(0.0, 1.0), Box(-1, 1, (1,))
SPEC = canter.Spec(Dict(a=Box(-99, 99, ()), b=Box(-99, 99, (2, 1))), PUSH)


def test_the_ensemble_learns_means_noise_and_events_in_any_units_and_doubts_the_unseen():
    descent, random = Optimizer("adam", canter.Linear(1e-2, 0)), np.random.default_rng(0)
    x = random.uniform(-1, 1, (1500, 62, 1))  # three members do not divide a batch
    noise, chance = random.normal(size=x.shape), random.random(x.shape)
    numbers = np.concatenate([500 + 100 * x + 10 * 4**x * noise, 1e-3 * x**2, 0 * x], axis=-1)
    batches = 1000 + 50 * x, numbers, chance < 0.4 + 0.4 * x, np.arange(1500.0)

    def step(ensemble, batch):
        return ensemble.fitted(*batch[:3], descent, Clock(batch[3], 1500.0))

    @jax.jit
    def run(batches):
        ensemble = Ensemble.of(3, 1, (32, 32), 3, 1, descent, KEY)
        ensemble, _ = jax.lax.scan(step, ensemble, batches)
        places = jnp.repeat(1000 + 50 * jnp.array([-0.5, 0.5, -4]), 3000)[:, None]
        return *ensemble.sample(places, KEY), ensemble.predict(places)[0]

    drawn, events, means = (np.reshape(x, (3, 3000, -1)) for x in run(batches))
    np.testing.assert_allclose(drawn[:2, :, 0].mean(1), [450, 550], atol=3)
    np.testing.assert_allclose(drawn[:2, :, 0].std(1), [5, 20], atol=2)
    np.testing.assert_allclose(drawn[:2, :, 1:].mean(1), [[2.5e-4, 0]] * 2, atol=2e-5)
    np.testing.assert_allclose(events[:2, :, 0].mean(1), [0.2, 0.6], atol=0.05)
    disagreement = means[:, :, 1].std(1)
    assert disagreement[2] > 10 * disagreement[0]


class Counts:
    """Known dynamics: each number gains 1, the action is paid, and a multiple of 10 is an end."""

    def sample(self, inputs, key):
        numbers = jnp.hstack([jnp.ones((len(inputs), 3)), inputs[:, 3:]])
        return numbers, inputs[:, :1] % 10 == 9


def test_rollouts_follow_the_model_and_start_again_from_a_real_state_after_an_end():
    agent = MBPO(horizon=3, n_step=2, hidden=(4,))
    starts = np.array([0, 18, 30, 40, 50], np.float32)[:, None] + np.arange(3)
    steps = jax.jit(lambda x: agent.imagine(agent.model(SPEC, KEY), Counts(), x, KEY))(starts)
    steps = jax.tree.map(np.array, steps)
    assert steps.obs["a"].T.tolist() == [[0, 1], [1, 2], [2, 3], [18, 19], [19, 0]]
    np.testing.assert_array_equal(steps.obs["b"][..., 0], steps.obs["a"][..., None] + [1, 2])
    np.testing.assert_array_equal(steps.next_obs["b"], steps.obs["b"] + 1)
    np.testing.assert_array_equal(steps.reward, steps.action.continuous[..., 0])
    np.testing.assert_array_equal(steps.terminated, steps.obs["a"] == 19)
    assert steps.first[1].tolist() == [False] * 4 + [True]


def test_sac_is_given_the_share_of_real_steps_and_only_those_in_the_models_warm_up(monkeypatch):
    monkeypatch.setattr(SAC, "update", lambda _, m, s, batch, *rest: (m, s, {"batch": batch}))
    agent = MBPO(real_share=0.25, model_warmup=1, hidden=(4,), model_hidden=(4,))
    obs, flags = SPEC.obs.zeros(1, 8), np.zeros((3, 1, 8), bool)
    action = Action(np.zeros((1, 8, 0), np.int32), np.full((1, 8, 1), 2.0))  # beyond any policy's
    batch = Trajectory(obs, action, np.ones((1, 8)), obs, *flags, np.zeros((1, 8, 0)), {})

    @jax.jit
    def run(batch):
        def update(state, _):
            _, state, metrics = agent.update(model, state, batch, KEY, CLOCK)
            return state, (metrics["batch"].action.continuous == 2).mean()

        model = agent.model(SPEC, KEY)
        return jax.lax.scan(update, agent.start(model, 1, KEY), length=2)[1]

    assert run(batch).tolist() == [1, 0.25]


class Brink(canter.Env):
    """Each step pays about 1, and more for a push. A push beyond 0.5 ends the episode."""

    observation_space, action_space = Box(-1, 1, (1,)), PUSH

    def reset(self, key):
        return (), jnp.zeros(1)

    def step(self, state, action, key):
        return state, canter.Step(jnp.zeros(1), 1 + 0.5 * action[0], action[0] > 0.5)


@pytest.mark.slow
def test_from_imagined_steps_alone_it_learns_to_stop_short_of_an_end():
    agent = small("mbpo", real_share=0, model_warmup=0, horizon=3, temperature=0.05)
    run = train(agent, Brink(), time_limit=20, steps=8192, num_envs=4)
    assert 0 < run.policy(np.zeros(1))[0] < 0.5
    assert run.policy.value(np.zeros(1)) > 8


@pytest.mark.parametrize(
    ("settings", "observations", "actions", "message"),
    [
        ({}, PUSH, Discrete(2), "MBPO needs continuous actions"),
        ({}, Box(0, 255, (8, 8, 3), np.uint8), PUSH, "'obs' is of the kind 'image'.*use SAC"),
        ({}, Dict(x=PUSH, gear=Discrete(3)), PUSH, "'gear' is of the kind 'choice'"),
        ({"memory": "gru"}, PUSH, PUSH, "Set frame_stack"),
        ({"prioritized": True}, PUSH, PUSH, "Set prioritized=no"),
        ({"batch_size": 4}, PUSH, PUSH, "lower members"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, observations, actions, message):
    with pytest.raises(canter.SettingError, match=message):
        MBPO(**settings).check(canter.Spec(observations, actions))
