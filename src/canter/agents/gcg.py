"""Generalised computation graphs (Kahn et al. 2018)."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from canter.agents.dqn import USUAL_EPSILON
from canter.agents.needs import require_bounded, require_discrete
from canter.agents.planner import Cell, Planner, Search, codes_of, forbidden, random_codes
from canter.agents.replaying import ReplayAgent, features_after
from canter.core.actions import Action
from canter.core.curves import Clock, Curve
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Positive, Scheduled
from canter.core.spec import Spec
from canter.core.trees import rows_of
from canter.core.types import Metrics, Schedule, Trajectory
from canter.ops.gradient import blend
from canter.ops.losses import regression
from canter.ops.returns import at_times, n_step

DECAY = 0.9  # from one horizon's weight to the next, if they are exponential
LARGEST_LATTICE = 2**14


class State(NamedTuple):
    target: Planner
    optimizer: Any
    updates: Array


class GCG(ReplayAgent):
    """Off-policy. Learns the values of sequences of actions, and plans with them at each step.

    With a horizon of 1 it is double DQN. Without the bootstrap, it is a model of the near future.
    """

    search_space: ClassVar[dict[str, Any]] = ReplayAgent.search_space | {
        "epsilon": "uniform(0.1, 1)"
    }

    horizon: Annotated[Count, FIXED] = 4
    weighting: Annotated[Literal["mean", "final", "exponential"], FIXED] = "mean"
    bootstrap: bool = True
    collision: Annotated[bool, FIXED] = False  # predict that episodes terminate, and avoid it
    target_every: Count = 100  # updates between copies to the target network
    cell_size: Annotated[Count, FIXED] = 32

    candidates: Count = 64  # random sequences for each action
    target_candidates: Count = 16  # and for each bootstrap
    lattice: bool = False  # try every sequence, in place of those
    levels: Annotated[int, Range(2)] = 3  # of each continuous dimension in a lattice
    hold: Count = 1  # steps for which a candidate keeps up each action

    epsilon: Annotated[float | Curve, Range(0, 1)] = USUAL_EPSILON
    noise_std: Scheduled = 0.1  # on continuous actions
    batch_size: Count = 32
    updates_per_step: Positive = 0.25
    rollout: Annotated[Count, FIXED] = 4
    learning_rate: Scheduled = 1e-3
    max_grad_norm: Positive | None = 10.0

    def check(self, spec: Spec) -> None:
        super().check(spec)
        (require_bounded if spec.actions.dimensions else require_discrete)(self, spec)
        size = self.search(self.candidates).lattice_size(spec.actions)
        if self.lattice and size > LARGEST_LATTICE:
            raise SettingError(
                f"The lattice has {size:,} sequences, and GCG can try {LARGEST_LATTICE:,}. Lower "
                "horizon or levels, raise hold, or set lattice=no."
            )

    def schedule(self, lanes: int) -> Schedule:
        plan = super().schedule(lanes)
        return replace(plan, window=plan.window + self.horizon - 1)

    def search(self, count: int) -> Search:
        return Search(self.horizon, self.hold, None if self.lattice else count, self.levels)

    def model(self, spec: Spec, key: Array) -> Planner:
        (network_key, cell_key), steps = jax.random.split(key), np.arange(self.horizon)
        network = self.build(spec, self.horizon + self.cell_size, network_key)
        cell = Cell(sum(spec.actions.sizes) + spec.actions.dimensions, self.cell_size, cell_key)
        shapes = {"mean": 1.0**steps, "final": steps == steps[-1], "exponential": DECAY**steps}
        weights = tuple((shapes[self.weighting] / shapes[self.weighting].sum()).tolist())
        return Planner(network, cell, spec, self.search(self.candidates), weights, self.collision)

    def init(self, model: Planner) -> State:
        return State(model, self.descent.init(model), jnp.zeros((), jnp.int32))

    def gauges(self, clock: Clock) -> Metrics:
        epsilon = jnp.where(clock.step < self.warmup, 1.0, clock.read(self.epsilon))
        return super().gauges(clock) | {"epsilon": epsilon}

    def act(
        self, model: Planner, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        keys, epsilon = jax.random.split(key, 4), self.gauges(clock)["epsilon"]
        word = jax.random.bits(keys[0], dtype=jnp.uint32)
        policy, memory = model(obs, memory, word, epsilon, clock.read(self.noise_std))
        discrete, chosen = policy.sample(keys[1])
        explore = jax.random.uniform(keys[2], (len(chosen), 1)) < epsilon
        random = jax.random.uniform(keys[3], chosen.shape, minval=-1, maxval=1)
        return Action(discrete, jnp.where(explore, random, chosen)), memory, {}

    def targets(
        self, model: Planner, old: Planner, batch: Trajectory, word: Array
    ) -> tuple[Array, Array, Array]:
        """For each [horizon, step, lane]: its target, whether that is known, and its last step.

        `model` chooses the sequence that follows, and `old` values it.
        """
        if self.collision:
            batch = batch._replace(reward=-1.0 * batch.terminated)
        time, starts = jnp.arange(len(batch.reward)), np.arange(self.span)
        ends = self.rows + self.n_step - 1

        def cut_at(end: Array) -> tuple[Array, Array, Array]:
            cut = batch._replace(truncated=batch.truncated | (time == end)[:, None])
            return n_step(cut, self.gamma, self.horizon + self.n_step - 1)

        reward, discount, last = (x[ends, starts] for x in jax.vmap(cut_at)(time))
        if not self.bootstrap:  # nothing then stands in for what a time limit cut off
            return reward, (last == ends[..., None]) | (discount == 0), last
        times, memory = jax.lax.collapse(last, 0, 2), batch.memory[0]
        sequences, scores = replace(model, search=self.search(self.target_candidates)).tried(
            features_after(model.network, batch, memory, times),
            at_times(batch.next_obs, times),
            word,
        )
        features = features_after(old.network, batch, memory, times)
        ahead = old.score(old.outputs(features, sequences[:, scores.argmax(-1)]))
        return reward + discount * ahead.reshape(last.shape), jnp.ones_like(last, bool), last

    @property
    def rows(self) -> np.ndarray:
        """Where in a window each sequence's actions are, [horizon, step]."""
        return np.arange(self.horizon)[:, None] + np.arange(self.span)

    def sequences(self, spec: Spec, batch: Trajectory, last: Array, word: Array) -> Array:
        """The actions taken, with random ones wherever those would have meant the same.

        That is after an episode's end, and in place of a later action where they are illegal. A
        plan cannot know of either, so such sequences must have values too: an illegal action
        stands for whatever the agent then does.
        """
        steps = rows_of(batch, self.rows)
        random, idle = random_codes(spec.actions, word, *last.shape), last < self.rows[..., None]
        if (mask := spec.mask(steps.obs)) is not None:
            idle |= forbidden(random, mask).at[0].set(False)
        return jnp.where(idle[..., None], random, codes_of(spec.actions, steps.action))

    def update(
        self, model: Planner, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Planner, State, Metrics]:
        words, batch = jax.random.bits(key, (2,), jnp.uint32), self.burnt_in(model, batch)
        target, known, last = self.targets(model, state.target, batch, words[0])
        taken, batch = self.sequences(model.spec, batch, last, words[1]), self.without_tail(batch)

        def loss(model: Planner) -> tuple[Array, Metrics]:
            features, _ = model.network.unroll(batch.obs, batch.memory[0], batch.first)
            outputs = model.outputs(features, taken)
            if self.collision:
                error = jax.nn.sigmoid(outputs) + target
                each = optax.sigmoid_binary_cross_entropy(outputs, -target)
            else:
                error, each = outputs - target, regression(outputs - target)
            each, error = (model.over_horizons(known * x) for x in (each, jnp.abs(error)))
            q_loss, priority = self.weighted(batch, each, error)
            return q_loss, {"q_loss": q_loss, "q": model.score(outputs).mean(), **priority}

        model, optimizer, metrics = self.descent.step(loss, model, state.optimizer, clock)
        copy = (state.updates + 1) % self.target_every == 0
        target_model = blend(state.target, model, 1.0 * copy)
        return model, State(target_model, optimizer, state.updates + 1), metrics
