import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import canter
from canter.replay.ring import Ring, Windows
from canter.runners.engine import Engine, seed_table
from canter.runners.runner import size_in_bytes
from tests.spy import train
from tests.tasks import Anything


def history(steps, lanes, stack, end_chance, seed=0):
    """Plain storage: every step with its own copies of both stacks. Rewards number the steps."""
    random = np.random.default_rng(seed)
    ended = random.random((steps, lanes)) < end_chance
    first = np.vstack([np.ones((1, lanes), bool), ended[:-1]])
    obs, next_obs = np.zeros((2, steps, lanes, stack), np.float32)
    for t in range(steps):
        obs[t] = np.where(first[t, :, None], random.random((lanes, stack)), next_obs[t - 1])
        next_obs[t] = np.hstack([obs[t, :, 1:], random.random((lanes, 1))])
    number = np.arange(steps * lanes, dtype=np.float32).reshape(steps, lanes)
    return canter.Trajectory(
        {"obs": obs}, number, number, {"obs": next_obs}, ended & False, ended, first, number, {}
    )


def filled(ring, steps, rollout, window=1, prioritized=False):
    rollouts = jax.tree.map(lambda x: jnp.asarray(x).reshape(-1, rollout, *x.shape[1:]), steps)
    empty = ring.init(jax.tree.map(lambda x: x[0], rollouts), prioritized)
    return jax.lax.scan(lambda replay, new: (ring.add(replay, new, window), None), empty, rollouts)[
        0
    ]


def drawn(ring, replay, key, batch, window):
    return Windows(ring, replay, *ring.uniform(replay, key, batch, window)).read(window)


def spec_of(stack):
    return canter.Spec(Box(0, 1, (stack,)), Discrete(2), stack)


def test_a_full_ring_holds_the_newest_rows_and_only_those():
    ring = Ring.sized(spec_of(1), 1, 10, 3, 1)
    batch = drawn(ring, filled(ring, history(15, 1, 1, 0.5), 3), jax.random.key(0), 5000, 1)
    numbers, counts = np.unique(batch.reward, return_counts=True)
    assert numbers.tolist() == list(range(5, 15))
    np.testing.assert_allclose(counts, 500, atol=80)


def test_windows_never_cross_the_write_head():
    ring = Ring.sized(spec_of(1), 1, 10, 1, 3)
    batch = drawn(ring, filled(ring, history(25, 1, 1, 0.3), 1), jax.random.key(0), 500, 3)
    assert (np.diff(batch.reward, axis=0) == 1).all()
    assert np.unique(batch.reward[0]).tolist() == list(range(15, 23))


@settings(max_examples=20)
@given(
    lanes=st.sampled_from([1, 3]),
    stack=st.sampled_from([1, 4]),
    window=st.sampled_from([1, 3]),
    end_chance=st.sampled_from([0.0, 0.2, 1.0]),
    tight=st.booleans(),
)
def test_samples_equal_those_of_plain_storage(lanes, stack, window, end_chance, tight):
    """With too few frames for such short episodes, old steps expire and none is corrupted."""
    ring = Ring(spec_of(stack), lanes, 16, (4 if tight else 16) * (1 + stack))
    steps = history(52, lanes, stack, end_chance)
    sample = jax.jit(
        lambda steps: drawn(ring, filled(ring, steps, 2), jax.random.key(0), 400, window)
    )
    batch = sample(steps)
    time, lane = np.divmod(np.asarray(batch.reward, int), lanes)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y[time, lane]), batch, steps)
    assert (np.diff(time, axis=0) == 1).all()
    assert time.max() == 51
    assert time.min() >= 36 if tight else time.min() == 36


@pytest.mark.parametrize("method", [canter.DQN, canter.Rainbow])
def test_a_million_stacked_frames_are_stored_once(method):
    spec = canter.Spec(Box(0, 255, (4, 84, 84), np.uint8), Discrete(4), stack=4)
    engine = Engine.of(method(buffer_size=1_000_000), (), spec, 1, 1)
    replay = jax.eval_shape(engine.init, seed_table(0), {}).replay
    assert size_in_bytes(replay) / 1e9 == pytest.approx(7.1, abs=0.05)


def test_a_replay_that_cannot_fit_is_refused_before_the_first_step(tmp_path):
    env = Anything(Box(0, 255, (84, 84), np.uint8))
    with pytest.raises(canter.SettingError, match=r"needs 7,\d+\.\d GB, but .* Set buffer_size to"):
        train(canter.DQN(buffer_size=10**9), env)
    with pytest.raises(canter.SettingError, match="at least 5"):
        train(canter.DQN(buffer_size=3), env)
    assert not env.actions
    assert not list(tmp_path.iterdir())


@settings(max_examples=8)
@given(
    stack=st.sampled_from([1, 4]),
    window=st.sampled_from([1, 3]),
    end_chance=st.sampled_from([0.1, 1.0]),
    tight=st.booleans(),
    steps=st.sampled_from([6, 52]),
)
def test_priorities_cover_exactly_the_whole_windows(stack, window, end_chance, tight, steps):
    ring = Ring(spec_of(stack), 3, 16, (4 if tight else 16) * (1 + stack))

    @jax.jit
    def places(steps):
        replay = filled(ring, steps, 2, window, prioritized=True)
        uniform = jax.random.uniform(jax.random.key(0), (len(replay.priorities.sums), 2000))
        by_priority = ring.place_of(replay, replay.priorities.draw(uniform, 1.0)[0])
        return by_priority, ring.uniform(replay, jax.random.key(1), 2000, window)

    one, other = (np.unique(x, axis=1) for x in places(history(steps, 3, stack, end_chance)))
    np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("stack", [1, 4])
def test_later_steps_stay_in_their_episode_and_cover_it(stack):
    ring, steps = Ring.sized(spec_of(stack), 2, 32, 2, 1), history(52, 2, stack, 0.25)

    @jax.jit
    def pairs(steps):
        replay = filled(ring, steps, 2)
        places = ring.uniform(replay, jax.random.key(0), 20_000, 1)
        windows = Windows(ring, replay, *places)
        return jnp.stack([windows.read(1).reward[0], windows.later(jax.random.key(1)).reward])

    episode = steps.first.cumsum(0).ravel()
    expected = {
        (a, b) for a in range(72, 104) for b in range(a, 104, 2) if episode[a] == episode[b]
    }
    assert set(map(tuple, np.array(pairs(steps), int).T)) == expected
