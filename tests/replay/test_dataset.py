import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.core.trees import joined
from canter.replay.dataset import EPISODE, Pages


def dataset(rows, length, memory):
    """Each step's reward is its number."""
    step = np.arange(rows)
    columns = {"obs": step / 2, "next_obs": step / 2 + 0.5, "action": step % 2, "reward": step}
    log = canter.read_log(columns | {"done": step % length == length - 1}, data_memory=memory)
    return log.dataset(log.spec())


@given(st.integers(1, 1500), st.integers(1, 40), st.sampled_from([2e-5, 1e-4]), st.integers(1, 50))
def test_a_pass_starts_a_window_at_every_step_and_joins_only_neighbours(
    rows, length, memory, batch
):
    data, _ = dataset(rows, length, memory).split(0.2)
    pages, started = Pages(data, batch, np.array([1, 2])), set()
    assert pages.capacity <= data.page_rows <= memory * 1e9 / 4 / 30
    assert pages.in_pass * pages.capacity <= 2 * rows + data.block_rows
    for number in range(pages.in_pass):
        steps, count = pages.steps(number)
        started |= set(steps.reward[pages.starts(number, count)].ravel().tolist())
        follows = np.diff(steps.reward[:count]) == 1
        assert steps.first[0] and (follows | steps.first[1:count]).all()
    assert started == set(joined([*data.chunks(7)]).reward.tolist())


@pytest.mark.parametrize("share", [0, 0.1, 0.5])
def test_validation_splits_by_episode(share):
    taught, held_out = (
        part.read(0, 3000).extras[EPISODE] for part in dataset(3000, 10, 1).split(share)
    )
    assert not set(taught) & set(held_out) and len(taught) + len(held_out) == 3000
    assert len(held_out) == pytest.approx(3000 * share, abs=20)
    assert len(set(held_out % 10)) == 10 * bool(share)
