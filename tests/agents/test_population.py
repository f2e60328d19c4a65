import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import canter
from canter.ops.statistics import centred_ranks
from tests.spy import train, weights
from tests.test_conformance import state_of

CLOCK = canter.Clock(0.0, 1.0)
TABLE = jnp.array(np.random.default_rng(0).normal(size=(8, 3)))


def members(agent, search):
    return jax.vmap(lambda m: agent.ask(search, m, TABLE.__getitem__))(jnp.arange(agent.population))


def test_ranks_are_centred_and_ties_share_theirs():
    np.testing.assert_allclose(
        centred_ranks(jnp.array([1e9, -3, 7, 7, 0])), [0.5, -0.5, 0.125, 0.125, -0.25]
    )


def test_es_mirrors_its_noise_and_steps_by_the_difference_in_ranks():
    agent = canter.ES(population=4, optimizer="sgd", learning_rate=1.0)
    search = agent.begin(jnp.ones(3))
    np.testing.assert_allclose(
        members(agent, search) - 1, [TABLE[0], -TABLE[0], TABLE[1], -TABLE[1]], atol=1e-6
    )
    centre, *_ = agent.tell(search, jnp.array([100.0, 1, 2, 3]), TABLE.__getitem__, CLOCK)
    np.testing.assert_allclose(centre - 1, (TABLE[0] - TABLE[1] / 3) / 4, atol=1e-6)


def test_ga_keeps_its_elites_mutates_its_parents_and_counts_ages():
    agent = canter.GA(population=8, elites=3, parents=2)
    search = agent.begin(jnp.ones(3))
    first = members(agent, search)
    np.testing.assert_allclose(first, 1 + TABLE.at[0].set(0))  # all but one are mutated
    best, search, _ = agent.tell(
        search, jnp.array([0.0, 0, 5, 0, 9, 0, 7, 0]), TABLE.__getitem__, CLOCK
    )
    second = members(agent, search)
    np.testing.assert_array_equal(best, first[4])
    np.testing.assert_array_equal(second[:3], first[np.array([4, 6, 2])])
    np.testing.assert_allclose(second[3:] - TABLE[3:], first[np.array([4, 6, 4, 6, 4])], atol=1e-6)
    # Scored again, the old best falls out. Among equals, the elder stays ahead.
    best, search, metrics = agent.tell(
        search, jnp.array([0.0, 0, 4, 4, 0, 3, 0, 0]), TABLE.__getitem__, CLOCK
    )
    np.testing.assert_array_equal(best, first[2])
    assert search.ages.tolist() == [2, 1, 1] and metrics["age_mean"] == 3 / 8


class Throw(canter.Env):
    """Pays an action at each step, for one step if it is negative and otherwise for five."""

    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, key):
        return jnp.array(0), jnp.zeros(1)

    def step(self, time, action, key):
        return time + 1, canter.Step(jnp.zeros(1), action[0], (action[0] < 0) | (time == 4))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_envs": 8},
        {"num_envs": 3, "backend": "gymnasium"},
        pytest.param({"num_envs": 1, "backend": "gymnasium"}, marks=pytest.mark.slow),
        pytest.param({"num_envs": 4, "workers": 2, "env_groups": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_fitness_is_each_members_own_whole_episode(settings):
    seen = []

    class Checked(canter.GA):
        def tell(self, search, fitness, noise, clock):
            bias = jax.vmap(lambda member: self.ask(search, member, noise)[1])(jnp.arange(8))
            jax.debug.callback(lambda *pair: seen.append(np.array(pair)), bias.clip(-1, 1), fitness)
            return super().tell(search, fitness, noise, clock)

    agent = Checked(population=8, hidden=(), noise_std=0.3, rollout=2)
    run = train(agent, Throw(), steps=1000, **settings)
    action, fitness = np.concatenate(seen, axis=1)
    assert len(seen) >= 13 and (action < 0).any()
    np.testing.assert_allclose(fitness, np.where(action < 0, action, 5 * action), atol=1e-5)
    assert run.policy([0]) == 1
    if settings["num_envs"] == 8:  # the episodes of those who wait for the others are not scored
        assert run.metrics[-1]["episodes"] // 8 == len(seen)


def test_ga_starts_from_a_checkpoint_and_saves_its_best_on_ctrl_c():
    source = train(canter.Reinforce(hidden=(), rollout=8), Throw(), steps=64, out="source")
    agent = canter.GA(population=8, hidden=(), noise_std=0.3)

    def interrupt(env):
        step, count = env.step, iter(range(10**9))
        env.step = lambda a: (next(count) == 99 and os.kill(os.getpid(), signal.SIGINT), step(a))[1]
        return env

    with pytest.raises(canter.Interrupted) as stop:
        train(
            agent,
            Throw(),
            init_from="source",
            wrappers=[interrupt],
            num_envs=1,
            keep_checkpoints=99,
        )
    run = stop.value.run
    start = canter.load(run.path / "checkpoints" / f"{0:012d}.safetensors")
    np.testing.assert_array_equal(weights(start), weights(source.policy))
    elites = state_of(run)["state.learner.generation.search.elites"]
    np.testing.assert_array_equal(weights(canter.load(run)), elites[0])
    assert canter.load(run)([0]) > source.policy([0]) + 0.1


def test_noise_is_annealed_between_generations():
    agent = canter.ES(population=4, hidden=(), noise_std=canter.Linear(0.5, 0.1, 0.5))
    run = train(agent, Throw(), steps=2000)
    assert state_of(run)["state.learner.generation.noise_std"] == pytest.approx(0.1)
    assert run.policy([0]) > 0.5 and max(row.get("generation", 0) for row in run.metrics) > 50
