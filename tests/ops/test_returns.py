import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter import Trajectory
from canter.ops.losses import project
from canter.ops.returns import gae, n_step, retrace, running_sum, v_trace

# How each step ends: it goes on, terminates, is truncated, does both, or is cut with no flag.
endings = st.text(".TLBC", min_size=6, max_size=6)


def batch_of(rewards, ends):
    def column(values):
        return jnp.array(list(values))[:, None]

    flags = column(e in "TB" for e in ends), column(e in "LB" for e in ends)
    first = column(e != "." for e in "C" + ends[:-1])
    return Trajectory({}, None, column(map(float, rewards)), {}, *flags, first, None, {})


@pytest.mark.parametrize(("end", "target"), [("T", 2), ("L", 4), ("B", 2), ("C", 4)])
def test_n_step_stops_where_the_episode_does(end, target):
    reward, discount, last = n_step(batch_of([1, 2, 100], f".{end}."), 0.5, 3)
    assert last.item() == 1
    assert (reward + discount * 8).item() == target


def test_a_reward_on_the_last_step_of_a_rollout_counts():
    zero = jnp.zeros((3, 1))
    advantage = gae(batch_of([0, 0, 1], "..."), zero, zero, 0.5, 1.0)
    np.testing.assert_allclose(advantage[:, 0], [0.25, 0.5, 1])


@given(endings, st.integers(0, 99), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_a_weighted_sum_of_errors_within_an_episode(ends, seed, gamma, lam):
    reward, value, next_value = np.random.default_rng(seed).normal(size=(3, 6))
    error = reward + gamma * next_value * [e not in "TB" for e in ends] - value
    expected = np.zeros(6)
    for start in range(6):
        for time in range(start, 6):
            expected[start] += (gamma * lam) ** (time - start) * error[time]
            if ends[time] != ".":
                break
    found = gae(batch_of(reward, ends), value[:, None], next_value[:, None], gamma, lam)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-4)


@given(endings, st.integers(1, 4))
def test_n_step_is_discounted_by_its_real_length(ends, n):
    rewards = np.arange(1.0, 7)
    reward, discount, last = (x[:, 0] for x in n_step(batch_of(rewards, ends), 0.9, n))
    for start in range(7 - n):
        stop = next((t for t in range(start, start + n) if ends[t] != "."), start + n - 1)
        length = stop - start + 1
        assert last[start] == stop
        assert reward[start] == pytest.approx(rewards[start : stop + 1] @ 0.9 ** np.arange(length))
        assert discount[start] == pytest.approx(0 if ends[stop] in "TB" else 0.9**length)


def test_running_sums_start_again_with_each_episode():
    first = jnp.array([False, False, True, False])
    np.testing.assert_allclose(running_sum(4.0, jnp.ones(4), first, 0.5), [3, 2.5, 1, 1.5])


@given(endings, st.integers(0, 99), st.floats(0, 1))
def test_v_trace_and_retrace_are_their_papers_sums(ends, seed, gamma):
    random = np.random.default_rng(seed)
    (reward, value, next_value), (rho, trace) = random.normal(size=(3, 6)), random.random((2, 6))
    error = reward + gamma * next_value * [e not in "TB" for e in ends] - value
    stops = [min(u for u in range(t, 6) if ends[u] != "." or u == 5) + 1 for t in range(6)]

    def sums(errors, shift):
        return np.array(
            [
                sum(
                    gamma ** (u - t) * trace[t + shift : u + shift].prod() * errors[u]
                    for u in range(t, stop)
                )
                for t, stop in enumerate(stops)
            ]
        )

    batch, columns = batch_of(reward, ends), jnp.array([value, next_value, rho, trace])[..., None]
    target, advantage = v_trace(batch, *columns[:2], gamma, *columns[2:])
    correction = sums(rho * error, 0)
    np.testing.assert_allclose(target[:, 0], value + correction, atol=1e-4)
    ahead = [correction[t + 1] if t + 1 < stop else 0 for t, stop in enumerate(stops)]
    np.testing.assert_allclose(advantage[:, 0], rho * (error + gamma * np.array(ahead)), atol=1e-4)
    found = retrace(batch, *columns[:2], gamma, columns[3])
    np.testing.assert_allclose(found[:, 0], value + sums(error, 1), atol=1e-4)


@given(st.integers(0, 99), st.booleans())
def test_projection_keeps_the_mass_and_the_mean(seed, even):
    random = np.random.default_rng(seed)
    atoms = 5 * np.linspace(-1, 1, 7) ** (1 if even else 3)
    places, mass = random.uniform(-7, 7, 7), random.dirichlet(np.ones(7))
    places[0] = atoms[seed % 7]  # exactly on an atom
    found = project(*map(jnp.array, (atoms, places, mass)))
    assert found.min() >= 0
    np.testing.assert_allclose(
        [found.sum(), found @ atoms], [1, mass @ places.clip(-5, 5)], atol=1e-5
    )
    assert np.count_nonzero(project(jnp.array(atoms), jnp.array(places), jnp.eye(7)[1]) > 1e-6) <= 2
