import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from canter.core.keys import env_keys, method_key
from canter.core.seeds import seed_words
from canter.ops.losses import clipped_surrogate
from canter.ops.minibatches import into_sequences, minibatch_indices, permutations
from canter.ops.statistics import Moments


@settings(max_examples=15)
@given(st.integers(1, 3000))
def test_permutations_hold_each_index_once(size):
    orders = jax.jit(permutations, static_argnums=(1, 2))(jax.random.key(size), size, 2)
    np.testing.assert_array_equal(np.sort(orders), [np.arange(size)] * 2)


def test_neighbours_share_a_minibatch_no_more_than_by_chance():
    batch_of = np.argsort(permutations(jax.random.key(0), 512, 4000), axis=1) // 128
    for other in (1, 4, 32):
        assert np.mean(batch_of[:, 0] == batch_of[:, other]) == pytest.approx(0.25, abs=0.03)
    assert stats.chisquare(np.bincount(batch_of[:, 7])).pvalue > 1e-3


def test_there_are_never_more_minibatches_than_samples():
    assert minibatch_indices(jax.random.key(0), 3, 2, 16).shape == (6, 1)


def test_sequences_are_consecutive_steps_of_one_lane():
    steps = jnp.arange(12)[:, None] + jnp.array([0, 100])
    cut = into_sequences(steps, 5)
    assert cut.shape == (4, 6)
    assert (np.diff(cut, axis=0) == 1).all()
    assert sorted(cut.ravel()) == sorted(steps.ravel())


@given(
    st.sampled_from([0, 1000, -1e5]), st.lists(st.sampled_from([1, 7, 64]), min_size=2, max_size=5)
)
def test_moments_equal_those_of_all_the_data(centre, sizes):
    data = np.random.default_rng(0).normal(centre, 2, (sum(sizes), 3)).astype(np.float32)
    moments = Moments.empty((3,))
    for part in np.split(data, np.cumsum(sizes)[:-1]):
        moments = moments.add(jnp.asarray(part))
    np.testing.assert_allclose(moments.mean, data.mean(0, float), rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(moments.variance, data.var(0, float), rtol=1e-2, atol=1e-2)


def test_the_surrogate_is_clipped_only_where_that_is_pessimistic():
    loss = clipped_surrogate(jnp.log(jnp.array([2, 2, 0.5, 0.5])), jnp.array([1, -1, 1, -1]), 0.2)
    np.testing.assert_allclose(loss, [-1.2, 2, -0.5, 0.8], rtol=1e-6)


def test_keys_with_neighbouring_counters_give_unrelated_numbers():
    words = seed_words(0, "act")
    for keys in (method_key(words, jnp.arange(4000)), env_keys(words, 1, (4000,))):
        draws = np.asarray(jax.vmap(jax.random.uniform)(keys))
        assert stats.kstest(draws, "uniform").pvalue > 1e-3
        assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.05
