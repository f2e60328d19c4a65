import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from canter import Replay, SettingError


def shares(replay, draws=20_000):
    batch = replay.sample(draws)
    np.testing.assert_array_equal(batch["n"], batch.ids)
    return np.bincount(batch.ids, minlength=replay.added) / draws, batch


@pytest.mark.parametrize("prioritized", [False, True])
def test_it_holds_the_newest_rows_with_their_extra_fields_and_counts(prioritized):
    replay = Replay(10, prioritized)
    for start in range(0, 15, 3):
        n = np.arange(start, start + 3)
        ids = replay.add(n=n, obs={"x": n[:, None] + np.array([0.1, 2**40])}, flag=n % 2 == 0)
        np.testing.assert_array_equal(ids, n)
        n[:] = -1  # it kept a copy
    found, batch = shares(replay)
    np.testing.assert_allclose(found, [0] * 5 + [0.1] * 10, atol=0.01)
    np.testing.assert_array_equal(batch["obs"]["x"], batch.ids[:, None] + np.array([0.1, 2**40]))
    np.testing.assert_array_equal(batch["flag"], batch.ids % 2 == 0)
    assert (batch.weights == 1).all()
    assert (len(replay), replay.added, replay.sampled, replay.evicted) == (10, 15, 20_000, 5)


def test_draws_and_weights_follow_the_priorities():
    replay = Replay(10, True, priority_exponent=1, importance_exponent=1)
    replay.add(n=[0, 1], priorities=[1, -3])
    found, batch = shares(replay)
    np.testing.assert_allclose(found, [0.25, 0.75], atol=0.01)
    np.testing.assert_allclose(batch.weights, np.array([1, 1 / 3])[batch.ids], rtol=1e-5)
    assert (replay.sample(20_000, importance_exponent=0).weights == 1).all()


def test_a_new_row_gets_the_greatest_priority_with_the_exponent_applied_once():
    replay = Replay(10, True, priority_exponent=0.5)
    replay.update_priorities(replay.add(n=[0, 1]), [2, 50])
    replay.add(n=[2])
    np.testing.assert_allclose(shares(replay)[0], np.array([1, 5, 5]) / 11, atol=0.01)


@settings(max_examples=15)
@given(st.sampled_from([1, 10, 300]), st.integers(0, 99))
def test_any_order_of_calls_equals_a_plain_list(capacity, seed):
    random, replay = np.random.default_rng(seed), Replay(capacity, True, 1, 0.5)
    plain, greatest = [], 0
    for turn in range(12):
        given = random.choice([0, 0.5, 1, 7], random.integers(1, 60)) * random.uniform(1, 2)
        if turn and random.random() < 0.5:
            ids = random.integers(len(plain), size=len(given))  # some repeat, and some are gone
            replay.update_priorities(ids, given)
            for row, priority in zip(ids, given, strict=True):
                if row >= len(plain) - capacity:
                    plain[row], greatest = priority + 1e-6, max(greatest, priority + 1e-6)
        elif random.random() < 0.5:
            replay.add(n=len(plain) + np.arange(len(given)), priorities=given)
            plain, greatest = [*plain, *(given + 1e-6)], max(greatest, *given[-capacity:] + 1e-6)
        else:
            replay.add(n=len(plain) + np.arange(len(given)))
            plain += [greatest or 1] * len(given)
    held = np.array(plain) * (np.arange(len(plain)) >= len(plain) - capacity)
    found, batch = shares(replay)
    np.testing.assert_allclose(found, held / held.sum(), atol=0.015)
    np.testing.assert_allclose(batch.weights, (held[held > 0].min() / held[batch.ids]) ** 0.5, 1e-4)


@pytest.mark.parametrize("axis", [0, -1])
def test_stacked_frames_are_stored_once_and_come_back_exactly(axis):
    frames = np.random.default_rng(0).integers(256, size=(204, 84, 84), dtype=np.uint8)
    stacks = np.array([np.stack(frames[t : t + 4], axis) for t in range(201)])
    replay = Replay(1000)
    for t in range(200):
        replay.add(obs=stacks[t : t + 1], next_obs=stacks[t + 1 : t + 2])
    batch = replay.sample(50)
    np.testing.assert_array_equal(batch["obs"], stacks[batch.ids])
    np.testing.assert_array_equal(batch["next_obs"], stacks[batch.ids + 1])
    held = {id(frame): frame for column in replay._columns for frame in column._rows[:200].flat}
    assert sum(map(sys.getsizeof, held.values())) < 1.01 * frames.nbytes


def test_a_field_that_starts_with_whole_numbers_keeps_later_fractions():
    replay = Replay(2)
    replay.add(reward=[1])
    replay.add(reward=[0.5])
    assert set(replay.sample(100)["reward"]) == {1, 0.5}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.add(n=[1]), r"given the fields \['n'\], but needs n, x"),
        (lambda r: r.add(n=[1], x=[[1, 2, 3]]), r"x has rows of shape \(3,\)"),
        (lambda r: r.add(n=[1, 2], x=[[1, 2]]), "one row for each step"),
        (lambda r: r.add(n=1, x=[1, 2]), "one row for each step"),
        (lambda r: r.add(n=["a"], x=[[1, 2]]), "not numbers"),
        (lambda r: r.add(n=[1, 2], x=[[1, 2], [3]]), "different shapes"),
        (lambda r: r.add(n=[1], x=[[1, 2]], priorities=[np.nan]), "must be finite"),
        (lambda r: r.update_priorities([0], [1, 2]), "as many priorities"),
        (lambda r: r.update_priorities([1], [1]), "not ids of this replay"),
        (lambda r: r.sample(0), "batch_size must be"),
        (lambda r: Replay(5).sample(1), "is empty"),
        (lambda r: Replay(5).add(n=[1], priorities=[1]), "prioritized=True"),
        (lambda r: Replay(10**13).add(n=[1]), "Lower its capacity"),
        (lambda r: Replay(10**9).add(obs=np.zeros((1, 4, 84, 84), np.uint8)), "needs 7,056.0 GB"),
        (lambda r: Replay(10**13, True), "Lower its capacity"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, message):
    replay = Replay(10, True)
    replay.add(n=[0], x=[[0.0, 0.0]])
    with pytest.raises(SettingError, match=message):
        call(replay)
    assert shares(replay)[0].tolist() == [1]
