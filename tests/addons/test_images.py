"""Add-ons on images: what each does to frames, and how they reach any method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from scipy import signal

import canter
from canter.core.hashing import mix
from canter.core.noise import Dice
from canter.ops.distributions import Hybrid
from tests.spy import train, weights
from tests.test_conformance import small

WORDS = mix(np.arange(200))
TRAINING = Dice(WORDS, mix(WORDS), True)
FRAMES = np.random.default_rng(0).uniform(0.1, 0.9, (200, 20, 20, 3)).astype(np.float32)
RANDOM = [
    canter.Cutout(),
    canter.RandomShift(),
    canter.ColorJitter(),
    canter.Invert(),
    canter.NetRand(),
]


def seen(addon, frames=FRAMES, dice=TRAINING, overlay=(0, 0)):
    space = Box(0, 255, frames.shape[1:], np.uint8)
    spec = canter.Spec(space, Discrete(2), image_layout="hwc", overlay=overlay)
    return np.array(
        jax.jit(lambda x: addon(lambda out: out["obs"], {"obs": x}, spec, dice))(frames)
    )


@pytest.mark.parametrize("addon", RANDOM, ids=lambda addon: type(addon).__name__)
def test_augmentations_act_in_training_spare_gauges_and_treat_a_stack_alike(addon):
    np.testing.assert_array_equal(seen(addon, dice=None), FRAMES)
    both = seen(addon, np.concatenate([FRAMES, FRAMES], -1), overlay=(3, 6))
    np.testing.assert_allclose(both[..., :3], both[..., 3:], atol=1e-5)
    np.testing.assert_array_equal(both[:, :3, :6, :3], FRAMES[:, :3, :6])
    assert (np.abs(both[..., :3] - FRAMES).max((1, 2, 3)) > 0.01).mean() > 0.4


def test_cutout_paints_up_to_five_solid_boxes():
    frames = seen(canter.Cutout(), np.full((200, 40, 40, 3), -1, np.float32))
    counts = np.array([len(np.unique(frame[frame[..., 0] >= 0, 0])) for frame in frames])
    assert set(counts) == set(range(6))
    sides = [(frame[..., 0] >= 0).sum(0).max() for frame in frames[counts == 1]]
    assert 10 < max(sides) <= 14


def test_a_shift_is_a_crop_of_the_padded_frame():
    padded, found = np.pad(FRAMES, [(0, 0), (2, 2), (2, 2), (0, 0)], "edge"), set()
    for before, after in zip(padded, seen(canter.RandomShift(pixels=2)), strict=True):
        (corner,) = [
            (y, x) for y, x in np.ndindex(5, 5) if (before[y : y + 20, x : x + 20] == after).all()
        ]
        found.add(corner)
    assert len(found) == 25


def test_colour_changes():
    inverted = seen(canter.Invert())
    negative = np.isclose(inverted, 1 - FRAMES).all((1, 2, 3))
    assert 0.4 < negative.mean() < 0.6 and (inverted[~negative] == FRAMES[~negative]).all()
    grey = seen(canter.Grayscale(), dice=None)
    np.testing.assert_allclose(grey, np.stack([FRAMES @ [0.299, 0.587, 0.114]] * 3, -1), atol=1e-6)
    still = {"brightness": 0, "contrast": 0, "saturation": 0}
    np.testing.assert_allclose(seen(canter.ColorJitter(**still, hue=0)), FRAMES, atol=1e-6)
    mild = 0.4 + FRAMES / 5
    turned = seen(canter.ColorJitter(**still), mild)
    np.testing.assert_allclose(
        [turned.mean(-1), turned.std(-1)], [mild.mean(-1), mild.std(-1)], atol=1e-5
    )


def test_netrand_is_a_convolution_of_glorots_size_and_one_rollout_in_ten_is_clean():
    pulse = np.zeros_like(FRAMES)
    pulse[:, 5, 5, 0] = pulse[:, 5, 10, 1] = pulse[:, 5, 15, 2] = 1
    answers, frames = seen(canter.NetRand(), pulse), seen(canter.NetRand())
    clean = (answers == pulse).all((1, 2, 3))
    assert 0.04 < clean.mean() < 0.16
    kernels = np.stack([answers[~clean, 4:7, x - 1 : x + 2] for x in (5, 10, 15)], 1)
    assert kernels.std() == pytest.approx((2 / 54) ** 0.5, rel=0.03)
    planes = zip(np.moveaxis(FRAMES[~clean][0], -1, 0), kernels[0, ..., 1], strict=True)
    expected = sum(signal.convolve2d(plane, kernel, "same") for plane, kernel in planes)
    np.testing.assert_allclose(frames[~clean][0, ..., 1], expected, atol=1e-5)


def test_netrand_adds_feature_matching_with_no_gradient_through_the_clean_side():
    spec, addon = (
        canter.Spec(Box(0, 255, (20, 20, 3), np.uint8), Discrete(2)),
        canter.NetRand(matching=3),
    )

    def nothing(scale):
        return 0 * addon(lambda out: scale * out["obs"], {"obs": FRAMES}, spec, TRAINING).sum()

    random = seen(addon)
    assert jax.jit(jax.grad(nothing))(1.0) == pytest.approx(
        3 * 2 * np.mean((random - FRAMES) * random), 1e-3
    )


def test_the_low_and_high_pass_add_up_and_are_set_apart_for_test():
    frames = np.random.default_rng(0).random((2, 64, 64, 3), np.float32)
    addon = canter.Spectrum(train="low", test="high")
    low, high = seen(addon, frames), seen(addon, frames, None)
    np.testing.assert_allclose(low + high, frames, atol=1e-5)
    assert (np.abs(np.fft.fft2(low[0, ..., 0])) > 1e-2).sum() == 49
    np.testing.assert_array_equal(seen(canter.Spectrum(), frames, None), low)
    np.testing.assert_array_equal(seen(canter.Spectrum(test="all"), frames, None), frames)


def test_they_refuse_a_task_with_no_images():
    with pytest.raises(canter.SettingError, match="Cutout needs images"):
        train("ppo", "CartPole-v1", addons=["cutout"])


class Tinted(canter.Env):
    """The answer is the way that the stripes run. In training, their colour tells it too."""

    observation_space, action_space = Box(0, 255, (8, 8, 3), np.uint8), Discrete(2)

    def __init__(self, misleading=False):
        self.misleading = misleading

    def reset(self, key):
        upright, phase = jax.random.bernoulli(key, shape=(2,))
        stripes = (np.arange(8) // 2 + phase) % 2
        pattern = 255 * jnp.where(upright, stripes, stripes[:, None])
        colour = jnp.where(upright != self.misleading, np.array([1, 0, 0]), np.array([0, 0, 1]))
        return upright, (pattern[..., None] * colour).astype(np.uint8)

    def step(self, upright, action, key):
        return upright, canter.Step(jnp.zeros((8, 8, 3), np.uint8), action == upright, True)


def test_netrand_learns_the_shape_where_the_control_learns_the_colour():
    agent = canter.PPO(
        rollout=1, epochs=1, minibatches=1, hidden=(), learning_rate=1e-3, entropy_weight=0.1
    )
    control, randomised = (
        train(agent, Tinted(), num_envs=64, steps=40_000, addons=addons)
        for addons in ([], ["netrand"])
    )
    assert canter.evaluate(control.policy, Tinted()).mean == 1
    assert canter.evaluate(control.policy, Tinted(misleading=True)).mean < 0.1
    assert canter.evaluate(canter.load(randomised), Tinted(misleading=True)).mean > 0.9


NOISY = {
    "dropout": 0.2,
    "batch_norm": True,
    "addons": ["grayscale", "netrand(draws=3)", "cutout", "spectrum(radius=3)"],
}


@pytest.mark.parametrize("backend", [pytest.param("native", marks=pytest.mark.slow), "gymnasium"])
def test_ppos_first_ratio_is_one_under_every_kind_of_noise(backend):
    agent = canter.PPO(rollout=4, epochs=1, minibatches=1, learning_rate=0.01, memory="lstm")
    run = train(agent, Tinted(), num_envs=4, steps=160, backend=backend, log_every=16, **NOISY)
    assert max(abs(row["kl"]) for row in run.metrics) < 1e-6
    assert np.ptp([row["entropy"] for row in run.metrics]) > 0.01


class Steered(Tinted):
    observation_space = Dict(view=Tinted.observation_space, gauge=Box(-1, 1, (1,)))
    action_space = Box(-1, 1, (1,))

    def reset(self, key):
        upright, view = super().reset(key)
        return upright, {"view": view, "gauge": jnp.zeros(1)}

    def step(self, upright, action, key):
        return upright, canter.Step(self.reset(key)[1], -jnp.abs(action[0] - upright), True)


@pytest.mark.parametrize(
    ("name", "env"), [("dqn", Tinted()), pytest.param("sac", Steered(), marks=pytest.mark.slow)]
)
def test_replay_methods_take_them_and_the_trained_policy_is_one_function(name, env):
    run = train(small(name, batch_size=8, warmup=8), env, steps=64, num_envs=2, **NOISY)
    policy, space = canter.load(run), env.observation_space
    np.testing.assert_array_equal(weights(policy), weights(run.policy))
    space.seed(0)
    each = [space.sample() for _ in range(3)]
    batch = jax.tree.map(lambda *rows: np.stack(rows), *each)
    values = policy.value(batch)
    np.testing.assert_allclose([policy.value(one) for one in each], values, rtol=1e-3, atol=1e-5)
    np.testing.assert_array_equal(policy.value(batch), values)
    np.testing.assert_allclose([policy(one) for one in each], policy(batch), atol=1e-4)
    moments = [x for path, x in jax.tree.leaves_with_path(policy.pure) if "moments" in str(path)]
    assert moments and all((x[1] != 1).all() for x in moments)


def test_views_average_probabilities():
    actions = canter.Spec(Box(0, 1), Dict(a=Discrete(2), b=Discrete(3))).actions
    chances = np.array([[[0.9, 0.1, 0.2, 0.2, 0.6]], [[0.3, 0.7, 0.6, 0.2, 0.2]]])
    none = jnp.zeros((2, 1, 0))
    mean = Hybrid(actions, np.log(chances) + 3, none, none, "clip").averaged()
    assert np.exp(mean.log_prob(canter.Action(np.array([[0, 1]]), none[0]))) == pytest.approx(
        0.6 * 0.2
    )
