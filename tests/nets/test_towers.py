"""Image encoders, and what is random or running in them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import canter
from canter.core.device import Program
from canter.core.hashing import bits_of, fraction
from canter.core.images import Image
from canter.core.noise import Dice
from canter.nets import spatial
from canter.nets.towers import ARCHITECTURES, Design, Tower
from canter.ops.gradient import Optimizer, with_loss

KEY, CLOCK, FRAME = jax.random.key(0), canter.Clock(0, 1), Image((64, 64, 3), "hwc")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def spec_of(shape, **facts):
    return canter.Spec(Box(0, 255, shape, np.uint8), Discrete(2), **facts)


@pytest.mark.parametrize(
    ("shape", "stack", "layout", "size", "colours"),
    [
        ((4, 84, 84), 1, "chw", (84, 84, 4), 1),
        ((4, 84, 84), 4, "thw", (84, 84, 4), 1),
        ((84, 84, 4), 1, "hwc", (84, 84, 4), 1),
        ((4, 84, 84, 3), 1, "thwc", (84, 84, 12), 3),
        ((2, 3, 60, 80), 2, "tchw", (60, 80, 6), 3),
        ((210, 160, 3), 1, "hwc", (210, 160, 3), 3),
        ((10, 10, 16), 1, "hwc", (10, 10, 16), 1),
        ((48, 64), 1, "hw", (48, 64, 1), 1),
    ],
)
def test_layouts_are_read_from_shapes_and_saved(shape, stack, layout, size, colours):
    spec = spec_of(shape, stack=stack)
    image = canter.Spec.from_json(spec.to_json()).images["obs"]
    assert (spec.to_json()["image_layouts"], image.size) == ({"obs": layout}, size)
    batch = np.random.default_rng(0).integers(256, size=(2, *shape))
    frames = image.channels_last(batch)
    np.testing.assert_array_equal(image.in_own_layout(frames), batch)
    corner = tuple({"h": 5, "w": 7}.get(axis, -1) for axis in layout)
    assert frames[1, 5, 7, -1] == batch[1][corner] and image.colours == colours


@pytest.mark.parametrize("shape", [(8, 8, 8), (3, 64, 3)])
def test_an_ambiguous_layout_is_an_error_until_it_is_set(shape):
    space = Box(0, 255, shape, np.uint8), Discrete(2)
    with pytest.raises(canter.SettingError, match="image_layout"):
        canter.Trainer(canter.PPO(), *space)
    spec = canter.PPO(image_layout="chw").spec(*space)
    assert canter.Spec.from_json(spec.to_json()).images["obs"].size == (*shape[1:], shape[0])


@pytest.mark.parametrize(
    ("name", "shape", "weights", "features"),
    [
        ("nature", (84, 84, 4), 1_684_128, 512),  # as in Stable-Baselines3
        ("impala", (64, 64, 3), 622_144, 256),
        ("impala_large", (64, 64, 3), 823_808, 256),
        ("impala_pooled", (64, 64, 3), 106_048, 256),
    ],
)
def test_published_networks_have_their_sizes(name, shape, weights, features):
    tower = jax.eval_shape(lambda: Tower(Design(name), Image(shape, "hwc"), KEY))
    assert (sum(x.size for x in jax.tree.leaves(tower)), tower.size) == (weights, features)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_size_of_image_works_or_is_refused(name):
    def features(frames):
        return Tower(Design(name), Image(frames.shape[1:], "hwc"), KEY)(frames, None)

    assert jax.eval_shape(features, np.zeros((2, 51, 70, 1), np.uint8)).shape[0] == 2
    if name == "nature":
        with pytest.raises(canter.SettingError, match="too small for the nature"):
            jax.eval_shape(features, np.zeros((2, 20, 20, 3), np.uint8))
    else:
        assert jax.eval_shape(features, np.zeros((2, 3, 5, 3), np.uint8)).shape[0] == 2


@settings(max_examples=8)
@given(st.sampled_from([(8, 4), (4, 2), (3, 1), (4, 4)]), st.integers(8, 21), st.integers(8, 21))
def test_a_folded_convolution_is_the_strided_one(window, rows, columns):
    (size, stride), reach = window, window[0] // window[1]
    x, kernel = noise(2, rows, columns, 3), noise(size, size, 3, 5)
    weight = kernel.reshape(reach, stride, reach, stride, 3, 5).swapaxes(1, 2).reshape(-1, 5)
    found = jax.jit(lambda x: spatial.convolve(spatial.fold(x, stride, False), weight, reach, 0))(x)
    windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))
    expected = np.einsum("nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], kernel)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 8, 6, 3), (1, 7, 5, 2)])
def test_pooling_is_the_same_on_the_cpu_and_elsewhere(shape, monkeypatch):
    def pooled():
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(spatial.max_pool(x)).sum()))(
            noise(*shape)
        )

    here = pooled()
    monkeypatch.setattr(spatial, "tracing_for_cpu", lambda: False)
    for mine, theirs in zip(here, pooled(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


def test_convolutions_in_loops_are_rearranged_and_give_the_same_result():
    """A user's own, channels first, strided and grouped, with both of its gradients."""
    layer = eqx.nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, groups=2, key=KEY)

    def slopes(weight, batches):
        def loss(weight, x):
            return (jax.vmap(eqx.tree_at(lambda it: it.weight, layer, weight))(x) ** 2).sum()

        return lax.map(lambda x: jax.grad(loss, (0, 1))(weight, x), batches)

    args = layer.weight, noise(2, 3, 4, 9, 8)
    compiled = Program(slopes, jax.devices("cpu")[0], *args).compile().result()
    for found, expected in zip(compiled(*args), jax.jit(slopes)(*args), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    text = Program(slopes, jax.devices("cpu")[0], *args)._traced.lower().as_text()
    assert (
        text.count("stablehlo.convolution")
        == text.count("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]")
        == 3
    )


def test_bfloat16_is_close_and_is_the_default_off_the_cpu(monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(4, 64, 64, 3), dtype=np.uint8)

    def features(precision):
        return jax.jit(lambda x: Tower(Design("patch", precision=precision), FRAME, KEY)(x, None))(
            frames
        )

    full, half = features("float32"), features("bfloat16")
    assert half.dtype == np.float32 and 0 < np.abs(full - half).max() < 0.03 * full.max()
    np.testing.assert_array_equal(features("auto"), full)
    monkeypatch.setattr("canter.nets.towers.tracing_for_cpu", lambda: False)
    np.testing.assert_array_equal(features("auto"), half)


def test_dropout_acts_in_training_alone_with_a_mask_for_each_sample():
    frames, words = np.full((3, 64, 64, 3), 200, np.uint8), jnp.array([1, 2, 1])

    @jax.jit
    def features():
        plain, tower = (Tower(Design("patch", rate), FRAME, KEY) for rate in (0, 0.3))
        return plain(frames, None), *(tower(frames, Dice(words, words, on)) for on in (False, True))

    plain, resting, training = features()
    np.testing.assert_array_equal(plain, resting)
    np.testing.assert_allclose(training[0], training[2], atol=1e-6)
    assert np.abs(training[0] - training[1]).max() > 0.01


def test_hashed_fractions_are_uniform_and_unrelated():
    draws = np.array(fraction(bits_of(jnp.arange(200), 500)))
    assert draws.min() > 0 and draws.max() < 1
    assert np.abs(np.histogram(draws, 20, (0, 1))[0] / 5000 - 1).max() < 0.05
    for table in (draws, draws.T):
        assert abs(np.corrcoef(table[1:].ravel(), table[:-1].ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("rule", ["adam", "muon"])
def test_batch_norm_tracks_statistics_that_no_optimiser_touches(rule):
    x, descent = 5 + 3 * noise(400, 2), Optimizer(rule, 1e-3, 1e-3, weight_decay=0.5)

    def step(loop, _):
        return descent.step(lambda norm: (jnp.sin(norm(x)).mean(), {}), *loop, CLOCK)[:2], None

    norm = spatial.BatchNorm(2)
    norm = jax.jit(lambda: lax.scan(step, (norm, descent.init(norm)), length=300)[0][0])()
    np.testing.assert_allclose(norm.moments.value, [x.mean(0), x.var(0)], rtol=1e-4)
    np.testing.assert_array_equal(norm(x[:1]), norm(x)[:1])

    def textbook(x):
        return norm.scale * (x - x.mean(0)) / jnp.sqrt(x.var(0) + spatial.EPSILON)

    slopes = (jax.grad(lambda x, f=f: jnp.sin(f(x)).sum())(x) for f in (norm, textbook))
    np.testing.assert_allclose(*slopes, atol=1e-4)


def test_muon_takes_orthogonal_steps_on_hidden_matrices_and_leaves_heads_to_adam():
    model = {"hidden": jnp.zeros((64, 32)), "head": jnp.zeros((32, 3))}
    slopes = {"hidden": noise(64, 32) * np.geomspace(1, 0.05, 32), "head": noise(32, 3)}
    descent = Optimizer("muon", 0.01)

    def loss(model):
        return sum((model[name] * slopes[name]).sum() for name in model), {}

    after = jax.jit(lambda: descent.step(loss, model, descent.init(model), CLOCK)[0])()
    sizes = np.linalg.svd(after["hidden"], compute_uv=False)
    assert sizes.max() < 2 * sizes.min() and 0.0015 < np.std(after["hidden"]) < 0.0025
    assert np.ptp(after["head"] / -np.sign(slopes["head"])) < 1e-5 and after["head"].any()


def test_a_loss_term_can_ride_on_a_value():
    assert jax.value_and_grad(lambda x: 3 * with_loss(x, x**2))(5.0) == (15, 13)


def test_dropout_with_no_image_encoder_is_refused():
    with pytest.raises(canter.SettingError, match="image encoders"):
        canter.Trainer(canter.PPO(dropout=0.1), Box(0, 1, (2,)), Discrete(2))
