"""The driver's scheduling, against processes that answer in any order, or die."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.runners.cluster.actor import Played
from canter.runners.cluster.crew import Member
from canter.runners.cluster.meter import Meter
from tests.runners.cluster.test_roles import driver_of


class Pretence:
    """A crew and its learners. Weights are their version, and a parcel is (actor, version)."""

    def __init__(self, driver, seed, risk):
        self.random, self.risk, self.playing, self.learning = random.Random(seed), risk, [], []
        self.updates, self.members, self.version = [], [SimpleNamespace()], 0
        driver.crew = driver.learners = self
        driver.actors = [
            Member("actor", i, None, 0, 0, ready=True) for i in range(driver.task.actors)
        ]
        driver.idle, driver.weights, driver.meter = list(driver.actors), 0, Meter()
        self.paces = [self.random.choice([1, 1, 30]) for _ in driver.actors]

    def ask(self, member, method, *args, then, lost=None, bulky):
        if method == "publish":
            return self.learning.append(lambda: then(None, self.version))
        report, parcel = Played(1, (0, np.zeros((0, 2))), 0), (member.index, args[0])
        answer = lost if self.random.random() < self.risk else lambda: then(report, parcel)
        self.playing.append((1 / self.paces[member.index], answer))

    def work(self, method, each, then, lost):
        def learn():
            self.updates.append(each)
            self.version = each[0][0] + 1
            then(None, self.version)

        def miss():
            self.version = each[0][0] + 1  # the same weights, under the next number
            lost()

        self.learning.append(miss if self.random.random() < self.risk / 4 else learn)

    def wait(self):
        assert self.playing or self.learning, "the run is stuck"
        if self.learning and (not self.playing or self.random.random() < 0.3):
            return self.learning.pop(0)()
        (place,) = self.random.choices(range(len(self.playing)), [p for p, _ in self.playing])
        self.playing.pop(place)[1]()


@given(
    st.integers(1, 2),
    st.integers(1, 4),
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(1, 3),
    st.sampled_from([0, 0.1]),
    st.integers(0, 1000),
)
def test_lag_and_the_queue_stay_bounded(learners, each, taken, max_lag, queue_size, risk, seed):
    actors, taken = learners * each, learners * min(taken, each)
    settings = {"actors": actors, "learners": learners, "actors_per_update": taken}
    driver = driver_of(canter.IMPALA(hidden=()), max_lag=max_lag, queue_size=queue_size, **settings)
    world = Pretence(driver, seed, risk)
    for _ in range(6):
        driver.advance(10)
    assert driver.iteration == 60 and (risk or len(world.updates) == 60)
    for update in world.updates:
        parcels = [parcel for _, *own in update for parcel in own]
        assert len({actor for actor, _ in parcels}) == len(parcels) == taken
        assert all(0 <= update[0][0] - version <= max_lag for _, version in parcels)
        assert all(a % learners == i for i, (_, *own) in enumerate(update) for a, _ in own)
    assert driver.meter.greatest()["queue_max"] <= actors * queue_size


@pytest.mark.parametrize("seed", range(3))
def test_in_step_every_update_has_a_new_rollout_from_every_actor(seed):
    driver = driver_of(canter.PPO(hidden=()), actors=4)
    world = Pretence(driver, seed, 0.1)
    driver.advance(40)
    assert len(world.updates) > 30 and not driver.counts["dropped_steps"]
    assert driver.counts["lost_steps"]
    for ((iteration, *parcels),) in world.updates:
        assert [actor for actor, _ in parcels] == [0, 1, 2, 3]
        assert len(world.updates) < 40 or {version for _, version in parcels} == {iteration}
