"""Each role's work, with no Ray between them."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import canter
from canter.config import Plan
from canter.core.curves import Clock
from canter.core.interrupts import Interrupts
from canter.core.types import WEIGHT
from canter.envs.sources import open_env
from canter.ops.pooling import Peers, among
from canter.runners.cluster.actor import Actor
from canter.runners.cluster.shard import Shard
from canter.runners.engine import key_for, seed_table
from canter.wiring import engine_for, runner_for
from tests.runners.cluster.helpers import total_bytes
from tests.tasks import Counter

STATISTICS = ["normalize_obs", "normalize_reward"]


def driver_of(agent, env="CartPole-v1", **settings):
    plan = Plan.resolve(agent, env, {"actors": 2, "num_envs": 4, **settings})
    plan.require_teacher()
    opened = open_env(env, plan.options.plain(None), 1, 0)
    return runner_for(plan, engine_for(plan, opened, None), opened, None, [0], 0, Interrupts())


def ready(role):
    role.prepare()
    return role


def learner_of(driver):
    learner = ready(driver.learner_role(driver.task, driver.learning, 1))
    learner.start({})
    return learner


def finish(work):
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return stop.value


def parcel_from(actor, learner, iteration=0):
    return finish(actor.collect(learner.publish(actor.wanted).load, iteration)).load


def state_of(learner):
    return jax.tree.unflatten(jax.tree.structure(learner.shapes), learner.arrays().values())


def assert_close(these, those, atol=1e-5):
    for this, that in zip(*map(jax.tree.leaves, (these, those)), strict=True):
        np.testing.assert_allclose(this, that, atol=atol, rtol=1e-4)


@pytest.mark.parametrize(
    "agent",
    [
        canter.PPO(epochs=3, minibatches=1),
        pytest.param(canter.A2C(normalize_advantage=True), marks=pytest.mark.slow),
        pytest.param(canter.TRPO(epochs=2, minibatches=1, cg_steps=4), marks=pytest.mark.slow),
        pytest.param(canter.Reinforce(), marks=pytest.mark.slow),
        pytest.param(canter.IMPALA(), marks=pytest.mark.slow),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_two_learners_make_the_update_of_one_on_the_joined_batch(agent):
    agent = agent.replace(rollout=32, hidden=(8,), optimizer="sgd", learning_rate=0.1)
    driver = driver_of(agent, actors=1, addons=STATISTICS)
    learner, whole, seeds = learner_of(driver), driver.learning, seed_table(0)
    rollout = parcel_from(ready(Actor(driver.task, 0, 1)), learner).content
    half, start = replace(whole, lanes=2), state_of(learner)

    def part(rollout, mean):
        with among(Peers(2, mean)):
            state = start._replace(carries=half.first_carries(seed_table(0)))
            return half.learn(state, half.empty_tally(), rollout, seeds, np.int32(0))[0][:2]

    halves = jax.tree.map(lambda x: np.stack(np.split(x, 2, axis=1)), rollout)
    both = jax.jit(jax.vmap(lambda x: part(x, lambda y: jax.lax.pmean(y, "i")), axis_name="i"))
    one = jax.jit(whole.learn)(start, whole.empty_tally(), rollout, seeds, 0)[0][:2]
    assert_close(both(halves), jax.tree.map(lambda x: np.stack([x, x]), one))
    with pytest.raises(AssertionError):
        assert_close(start.policy.model, one[0].model, atol=1e-3)


def test_the_parameter_server_makes_the_update_of_a2c_from_gradients_alone():
    addons = [canter.NormalizeObs(warmup=400), "normalize_reward"]
    driver = driver_of(canter.A3C(hidden=(8,), rollout=200), addons=addons)
    server, actor = learner_of(driver), ready(driver.actor_role(driver.task, 0, 1))
    plain, engine, start = ready(Actor(driver.task, 0, 1)), driver.task.engine, state_of(server)
    rollout, parcel = parcel_from(plain, server).content, parcel_from(actor, server)
    assert total_bytes(parcel) < total_bytes(start.policy) + 500 < total_bytes(rollout) / 10

    learn, own = jax.jit(engine.learn), start._replace(carries=engine.first_carries(seed_table(0)))
    for at in (0, 1):  # within the warm-up, and after it
        server.hold(jax.tree.leaves(start))
        server.learn(at, parcel)
        state, tally = learn(own, engine.empty_tally(), rollout, seed_table(0), at)
        assert_close(state_of(server)[:2], state[:2])
        assert server.metrics() == pytest.approx(engine.read(tally), rel=1e-4)
        assert tally.updates == at


class Peeking(canter.Addon):
    """Its statistic is not pooled."""

    def init(self, spec, lanes):
        return np.float32(0), ()

    def update(self, stats, carry, rollout, agent):
        return stats + rollout.reward.sum(), carry


class Looping(canter.PPO):
    def schedule(self, lanes):
        return replace(super().schedule(lanes), sends_gradients=True, lag=1)


@pytest.mark.parametrize(("kind", "addons"), [(canter.A3C, [Peeking()]), (Looping, [])])
def test_what_needs_more_than_gradients_is_refused(kind, addons):
    driver = driver_of(kind(hidden=()), addons=addons)
    with pytest.raises(canter.SettingError, match="only gradients and statistics"):
        driver.learner_role(driver.task, driver.learning, 1).compile()


@pytest.mark.parametrize("kind", [canter.ES, pytest.param(canter.GA, marks=pytest.mark.slow)])
def test_players_follow_the_search_from_returns_alone(kind):
    driver = driver_of(kind(population=8), addons=["normalize_obs"])  # so two waves a generation
    selector = learner_of(driver)
    players = [ready(driver.actor_role(driver.task, index, index)) for index in range(2)]
    first = state_of(selector).policy
    start, sent = (selector.shared(players[0].wanted),), 0
    for wave in range(5):
        results = [finish(player.wave(wave, *start)).load for player in players]
        start = None, *selector.select(wave + 1, *results)
        sent += total_bytes([totals for totals, _ in results]) + total_bytes(start)
    assert sent < total_bytes(first.model) / 10

    for player in players:
        finish(player.wave(5, *start))
    copies = [jax.tree.unflatten(jax.tree.structure(p.shapes), p._leaves) for p in players]
    state = state_of(selector)
    assert state.learner.generation.number == 2 and state.policy.stats["NormalizeObs"]["obs"].count
    for copy in copies:
        assert_close(
            (copy.policy, copy.learner.generation), (state.policy, state.learner.generation)
        )
    members = [jax.tree.leaves(copy.learner.wave.members)[0] for copy in copies]
    assert len(np.unique(np.concatenate(members), axis=0)) == 4


@pytest.fixture(scope="module")
def apex():
    agent = canter.ApeX(hidden=(8,), warmup=0, buffer_size=256, importance_exponent=1.0)
    driver = driver_of(agent, lambda: Counter(length=7))
    actors = [ready(driver.actor_role(driver.task, index, index)) for index in range(2)]
    return driver, learner_of(driver), actors


def test_first_priorities_are_those_that_the_learner_would_give(apex):
    driver, learner, (actor, _) = apex
    shard, engine = ready(Shard(driver.task, [0], 1, 256, 0)), driver.learning
    for _ in range(3):  # the ring wraps
        shard.add(parcel_from(actor, learner), 0)
    batches, places = shard.sample(0, np.inf)
    batch = jax.tree.map(lambda x: x[:, 0], batches)
    np.testing.assert_array_equal(batch.reward, batch.obs["obs"][..., 0] + 1)

    def errors(state, batch):
        key = lambda purpose: key_for(seed_table(0), purpose)  # noqa: E731
        return engine.study(state, engine.empty_tally(), batch, key, Clock(0.0, 1.0))[2]

    priorities = shard._states[0].replay.priorities
    held = np.ravel(priorities.sums[0])[places[1] % 64 * 2 + places[2]]
    np.testing.assert_allclose(held, jax.jit(errors)(state_of(learner), batch) ** 0.6, rtol=1e-3)
    assert len(np.unique(held)) > 3 and (places[1] % 32 > 29).any()  # some span two rollouts


def test_a_shard_draws_from_its_rings_as_from_one_and_ignores_stale_priorities(apex):
    driver, learner, actors = apex
    shard = ready(Shard(driver.task, [0, 1], 40, 100, 0))

    def add(index, priority):
        parcel = parcel_from(actors[index], learner)
        rollout, found = parcel.content
        return shard.add(parcel._replace(content=(rollout, np.full_like(found, priority))), 0)

    add(0, 1.0)
    assert add(1, 3 ** (1 / 0.6)) == pytest.approx((128, 60 * 1 + 60 * 3, 1), rel=1e-3)
    batches, places = shard.sample(0, 0.5)  # another shard has a smaller priority
    assert places[0].mean() == pytest.approx(0.75, abs=0.03)
    assert places[0].reshape(40, 100).mean(1).min() > 0.5  # each batch has both
    weights = batches.extras[WEIGHT][0].ravel()
    np.testing.assert_allclose(weights, np.where(places[0], 0.5 / 3, 0.5), rtol=1e-3)
    assert batches.first[0].ravel()[places[1] == 0].all()  # their streams begin in mid-episode

    before = [add(index, 1.0) for index in (0, 0, 1, 1)][-1]
    assert shard.rank(places, np.full((40, 100), 100, np.float32), 0) == before


def test_each_actor_has_its_own_epsilon():
    driver = driver_of(canter.ApeX(hidden=(), warmup=0), actors=3, num_envs=3000)
    state, obs = jax.jit(driver.learning.init)(seed_table(0), {}), {"obs": np.ones((1000, 4))}
    key, shares = jax.random.key(0), []
    for actor in range(3):
        how = obs, np.zeros((1000, 0)), np.ones(1000, bool), key, key, Clock(0.0, 1.0)
        chosen = jax.jit(driver.task.engine_of(actor).act)(state.policy, *how)[0].action.discrete
        shares.append(2 * min(chosen.mean(), 1 - chosen.mean()))
    np.testing.assert_allclose(shares, 0.4 ** np.array([1, 4.5, 8]), rtol=0.2, atol=0.012)


@pytest.mark.parametrize(
    ("num_envs", "actors", "env", "lanes"),
    [(None, 2, "CartPole-v1", 8), (None, 3, Counter, 3), (1, 16, Counter, 16), (5, 2, Counter, 4)],
)
def test_actors_share_the_environments_equally(num_envs, actors, env, lanes):
    driver = driver_of(canter.PPO(), env, num_envs=num_envs, actors=actors)
    assert (driver.engine.lanes, driver.task.making.num_envs) == (lanes, lanes // actors)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("ppo", {"actors": None, "learners": 2}, "Give --actors"),
        ("ppo", {"actors": None, "address": "auto"}, "Give --actors"),
        ("ppo", {"actors": 3, "learners": 2}, "must divide"),
        ("ppo", {"shards": 2}, "no use for shards"),
        ("ppo", {"actors_per_update": 1}, "max_lag above 0"),
        ("ppo", {"lockstep": False}, "in one process"),
        ("ppo", {"address": "ray://127.0.0.1:1"}, "Ray Client"),
        ("ppo", {"env": Counter()}, "An instance"),
        ("a3c", {"learners": 2}, "no use for learners"),
        ("dqn", {"shards": 3}, "no more shards than actors"),
        ("dqn", {"buffer_size": 100}, "a rollout from each actor"),
        ("bc", {"data": "log.csv"}, "learns from its log"),
    ],
)
def test_settings_that_do_not_fit_are_refused_before_ray_starts(method, settings, message):
    with pytest.raises(canter.SettingError, match=message):
        canter.train(method, **{"env": "CartPole-v1", "actors": 2, "progress": False, **settings})
    assert not Path("runs").exists()
