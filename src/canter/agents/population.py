"""Methods that search over weights, by `ask` and `tell`.

Each environment plays one member for one whole episode, and the members are one `vmap`. With
fewer environments than a generation needs episodes, they play in waves. A member is a function
of the search's state, a seed and its number, so only those and its return ever need to travel.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from canter.agents.actor_critic import Actor, ActorAgent
from canter.core.actions import Action
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.keys import method_key
from canter.core.observations import Observation
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Positive, Scheduled
from canter.core.spec import Spec
from canter.core.types import DUE, LANE, Metrics, Schedule, Trajectory
from canter.ops.gradient import trained
from canter.ops.returns import at_times, running_sum
from canter.ops.sparse import when

Noise = Callable[[Array], Array]
"""From a number to a vector of this generation's Gaussian noise, already scaled."""


class Generation(NamedTuple):
    search: Any  # the method's own
    seed: Array
    number: Array
    noise_std: Array
    scores: Array  # [member, 3]: the sums of its returns and lengths, and its episodes


class Wave(NamedTuple):
    number: Array
    members: Actor  # one for each lane
    started: Array  # [lane]: whether an episode has begun under this member
    finished: Array
    totals: Array  # [lane, 2]: that episode's return and length so far


class State(NamedTuple):
    generation: Generation
    wave: Wave


class Population(ActorAgent):
    population: Annotated[int, Range(2), FIXED] = 64
    episodes: Annotated[Count, FIXED] = 1  # that each member's fitness is the mean return of
    noise_std: Scheduled = 0.05
    sampled: bool = False  # whether members sample their actions
    rollout: Annotated[Count | None, FIXED] = None  # steps between looks at who has finished
    initial_std: Positive = 0.1
    hidden: Annotated[tuple[Count, ...], FIXED] = (32, 32)

    def begin(self, weights: Array) -> Any:
        """The search's first state, from a flat vector of weights."""
        raise NotImplementedError

    def ask(self, search: Any, member: Array, noise: Noise) -> Array:
        """One member's weights."""
        raise NotImplementedError

    def tell(
        self, search: Any, fitness: Array, noise: Noise, clock: Clock
    ) -> tuple[Array, Any, Metrics]:
        """From every member's fitness: the policy's weights, a new state, and metrics."""
        raise NotImplementedError

    @property
    def usual_envs(self) -> int:  # type: ignore[override]
        return self.population * self.episodes

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.batch_norm:
            raise SettingError("batch_norm learns from gradients, and here are none. Leave it out.")

    def schedule(self, lanes: int) -> Schedule:
        return Schedule(self.rollout or min(lanes, 16))

    def start(self, model: Actor, lanes: int, key: Array) -> State:
        search, zero = self.begin(ravel_pytree(trained(model))[0]), jnp.zeros((), jnp.int32)
        noise_std, scores = Clock(0.0, 1.0).read(self.noise_std), jnp.zeros((self.population, 3))
        generation = Generation(
            search, jax.random.key_data(key), zero, jnp.float32(noise_std), scores
        )
        return State(generation, self._wave(model, generation, zero, jnp.arange(lanes), lanes))

    def explorer(self, model: Actor, state: State) -> Actor:
        return state.wave.members

    def restarts(self, state: State) -> Array:
        return ~state.wave.started.any()

    def act(
        self, model: Actor, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        def one(member: Actor, obs: Observation, memory: Array, key: Array) -> tuple[Action, Array]:
            policy, memory = member(obs, memory)
            return policy.sample(key) if self.sampled else policy.mode(), memory

        if len(memory) < len(model.log_std):  # the environments step in groups
            model = jax.tree.map(lambda leaf: leaf[obs[LANE]], model)
        return *jax.vmap(one)(model, obs, memory, jax.random.split(key, len(memory))), {}

    def update(
        self, model: Actor, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Actor, State, Metrics]:
        state, over, totals = self.played(state, batch)
        return self.advance(model, state, over, totals, jnp.arange(len(totals)), clock)

    def played(self, state: State, batch: Trajectory) -> tuple[State, Array, Array]:
        wave = _played(state.wave, batch)
        return state._replace(wave=wave), wave.finished.all(), wave.totals

    def dealt(self, model: Actor, state: State, own: Array, lanes: int) -> State:
        wave = self._wave(model, state.generation, state.wave.number, own, lanes)
        return state._replace(wave=wave)

    def advance(
        self, model: Actor, state: State, over: Array, totals: Array, own: Array, clock: Clock
    ) -> tuple[Actor, State, Metrics]:
        (generation, wave), lanes = state, len(totals)
        last = over & ((wave.number + 1) * lanes >= self.population * self.episodes)
        played = over * jnp.column_stack([totals, jnp.ones(lanes)])
        members = self._members(wave.number, jnp.arange(lanes), lanes)
        scores = generation.scores.at[members].add(played)

        def select(carry: tuple[Actor, Generation, Any]) -> tuple[Actor, Generation, Metrics]:
            model, generation, _ = carry
            fitness, length = (scores[:, :2] / scores[:, 2:]).T
            weights, search, metrics = self.tell(
                generation.search, fitness, _noise(model, generation), clock
            )
            number, noise_std = generation.number + 1, jnp.float32(clock.read(self.noise_std))
            metrics |= {"fitness_mean": fitness.mean(), "fitness_median": jnp.median(fitness)}
            metrics |= {
                "fitness_best": fitness.max(),
                "fitness_length": length.mean(),
                "generation": number,
            }
            return (
                _with(model, weights),
                Generation(search, generation.seed, number, noise_std, 0 * scores),
                metrics,
            )

        start = model, generation._replace(scores=scores)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(select, (*start, None))[2])
        model, generation, metrics = when(last, select, (*start, blank))
        number = jnp.where(last, 0, wave.number + 1)
        wave = when(over, lambda _: self._wave(model, generation, number, own, lanes), wave)
        return model, State(generation, wave), metrics | {DUE: last}

    def _members(self, wave: Array, own: Array, lanes: int) -> Array:
        return (wave * lanes + own) % self.population

    def _wave(
        self, model: Actor, generation: Generation, number: Array, own: Array, lanes: int
    ) -> Wave:
        def member(index: Array) -> Actor:
            return _with(model, self.ask(generation.search, index, _noise(model, generation)))

        members, no = jax.vmap(member)(self._members(number, own, lanes)), jnp.zeros(len(own), bool)
        return Wave(number, members, no, no, jnp.zeros((len(own), 2)))


def _played(wave: Wave, batch: Trajectory) -> Wave:
    """After a rollout. Only each lane's first whole episode counts."""
    started = wave.started | (jnp.cumsum(batch.first, 0) > 0)
    gains = jnp.stack([batch.reward, jnp.ones_like(batch.reward)], axis=-1)
    totals = running_sum(wave.totals, gains, batch.first[..., None])
    ended = (batch.terminated | batch.truncated) & started
    until = jnp.where(ended.any(0), ended.argmax(0), len(ended) - 1)
    totals = jnp.where(wave.finished[:, None], wave.totals, at_times(totals, until[None])[0])
    return wave._replace(started=started[-1], finished=wave.finished | ended.any(0), totals=totals)


def _with(model: Actor, weights: Array) -> Actor:
    return eqx.combine(ravel_pytree(trained(model))[1](weights), model)


def _noise(model: Actor, generation: Generation) -> Noise:
    shape = ravel_pytree(trained(model))[0].shape

    def noise(index: Array) -> Array:
        key = method_key(generation.seed, generation.number, index)
        return generation.noise_std * jax.random.normal(key, shape, jnp.float32)

    return noise
