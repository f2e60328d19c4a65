import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import canter
from canter.nets.encoders import Encoder
from canter.nets.towers import Design

KEY = jax.random.key(0)


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_unrolling_equals_stepping_and_forgets_earlier_episodes(memory):
    spec = canter.Spec(Box(-1, 1, (3,)), Discrete(2))
    network = canter.PPO(memory=memory, memory_size=8).build(spec, 2, KEY)
    obs, first = jax.random.normal(KEY, (6, 2, 3)), jnp.zeros((6, 2), bool).at[3].set(True)
    carried = start = jnp.ones((2, network.memory_size))
    features, memories = network.unroll({"obs": obs}, start, first)
    for t in range(3):
        stepped, carried = network.features({"obs": obs[t]}, carried)
        np.testing.assert_allclose(stepped, features[t], atol=1e-5)
        np.testing.assert_allclose(carried, memories[t], atol=1e-5)
    changed, _ = network.unroll({"obs": obs.at[0].add(1)}, start, first)
    assert not np.allclose(changed[2], features[2])
    np.testing.assert_array_equal(changed[3:], features[3:])


def test_choices_are_one_hot_and_images_are_divided_once():
    space = Dict(a=MultiDiscrete([2, 3], start=[5, 5]), b=Box(0, 255, (1, 2), np.uint8))
    spec = canter.Spec(space, Discrete(2))
    obs = spec.obs.encode({"a": [6, 5], "b": [[255, 51]]}, None)
    np.testing.assert_allclose(
        Encoder.of(spec, spec.obs.fields, Design("flat"), None, KEY)(obs), [[0, 1, 1, 0, 0, 1, 0.2]]
    )


@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4), (4, 84, 84, 3)])
def test_a_users_network_gets_images_in_their_own_layout(shape):
    seen = []

    def network(shape, key):
        seen.append(shape)
        return eqx.nn.Lambda(lambda image: jnp.array([image.max(), image.shape[0]]))

    spec = canter.Spec(Box(0, 255, shape, np.uint8), Discrete(2))
    encoder = Encoder.of(spec, spec.obs.fields, Design("patch"), network, KEY)
    features = encoder(spec.obs.encode(np.full(shape, 255), None))
    assert seen == [shape]
    np.testing.assert_allclose(features, [[1, shape[0]]])


def test_a_network_that_is_not_a_module_is_refused():
    with pytest.raises(canter.SettingError, match=r"equinox\.Module"):
        canter.Trainer(canter.PPO(network=lambda shape, key: jnp.tanh), Box(0, 1), Discrete(2))
