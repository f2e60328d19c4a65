"""A model that values sequences of actions, and acts on the first of the best that it finds.

A sequence is [step, ..., code]. An action's code is its numbers, or else a one-hot code of each
choice, side by side as in an action mask.
"""

import math
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.agents.action_values import SAMPLING_EPSILON
from canter.agents.td3 import SAMPLING_STD
from canter.core.actions import Action, Actions
from canter.core.agent import Model
from canter.core.hashing import below, bits_of, fraction
from canter.core.observations import Field, Observation
from canter.core.spec import Spec
from canter.nets.encoders import as_floats
from canter.nets.layers import Dense, dense_layers
from canter.nets.network import Network
from canter.ops.distributions import EpsilonGreedy, Hybrid


def codes_of(actions: Actions, action: Action) -> Array:
    field = Field("action", "choice", (len(actions.sizes),), actions.sizes)
    return as_floats(field, action.discrete) if actions.sizes else action.continuous


def random_codes(actions: Actions, word: Array, *lead: int) -> Array:
    """Of uniform actions. They are a hash of `word`, so a saved policy keeps its candidates."""
    bits = bits_of(word, *lead, len(actions.sizes) or actions.dimensions)
    if actions.sizes:
        return codes_of(actions, Action(below(bits, np.array(actions.sizes)), None))
    return 2 * fraction(bits) - 1


def forbidden(codes: Array, mask: Array) -> Array:
    return ((codes > 0) & ~mask).any(-1)


@dataclass(frozen=True)
class Search:
    """Which sequences are tried. Each discrete action starts an equal run of them, in order."""

    horizon: int
    hold: int  # steps for which each action is kept up
    count: int | None  # of random sequences; None is the whole lattice
    levels: int  # of each continuous dimension in a lattice

    @property
    def decisions(self) -> int:
        return math.ceil(self.horizon / self.hold)

    def lattice_size(self, actions: Actions) -> int:
        return math.prod(self._sizes(actions)) ** self.decisions

    def sequences(self, actions: Actions, word: Array) -> Array:
        """[step, candidate, code]. Where discrete ones are few enough, all are tried."""
        if self.count is None or (actions.sizes and self.lattice_size(actions) <= self.count):
            codes = self._lattice(actions, self.decisions)
        elif actions.sizes:
            firsts = self._lattice(actions, 1)
            firsts = jnp.repeat(firsts, math.ceil(self.count / firsts.shape[1]), axis=1)
            later = random_codes(actions, word, self.decisions - 1, firsts.shape[1])
            codes = jnp.concatenate([firsts, later]) if self.decisions > 1 else firsts
        else:
            codes = random_codes(actions, word, self.decisions, self.count)
        return codes[np.arange(self.horizon) // self.hold]

    def _sizes(self, actions: Actions) -> tuple[int, ...]:
        return actions.sizes or (self.levels,) * actions.dimensions

    def _lattice(self, actions: Actions, steps: int) -> Array:
        sizes = self._sizes(actions)
        index = jnp.indices(sizes * steps).reshape(steps, len(sizes), -1).swapaxes(1, 2)
        return codes_of(actions, Action(index, 2 * index / (self.levels - 1) - 1))


class Cell(eqx.Module):
    """A gated cell in which an action scales and shifts the state's drive (Wu et al. 2016)."""

    from_action: Dense
    gate: Dense  # apart from `new`: on a CPU, splitting one product makes a step far slower
    new: Dense
    readout: Dense

    def __init__(self, codes: int, width: int, key: Array) -> None:
        shapes = [(codes, 4 * width), (width, width), (width, width), (width, 1)]
        gains = [math.sqrt(width / 2), 1.0, 1.0, 0.1]
        self.from_action, self.gate, self.new, self.readout = dense_layers(shapes, gains, key)

    def __call__(self, state: Array, sequence: Array) -> Array:
        """A number after each step. The two broadcast, so that states can share candidates."""

        def step(state: Array, driven: list[Array]) -> tuple[Array, Array]:
            gate = jax.nn.sigmoid(self.gate(state) * (1 + driven[0]) + driven[1])
            new = jnp.tanh(self.new(state) * (1 + driven[2]) + driven[3])
            state += gate * (new - state)
            return state, self.readout(state)[..., 0]

        lead = jnp.broadcast_shapes(state.shape[:-1], sequence.shape[1:-1])
        state = jnp.broadcast_to(state, (*lead, state.shape[-1]))
        return jax.lax.scan(step, state, jnp.split(self.from_action(sequence), 4, axis=-1))[1]


class Planner(Model):
    network: Network  # gives a part of each horizon's output, and the cell's first state
    cell: Cell
    spec: Spec = eqx.field(static=True)
    search: Search = eqx.field(static=True)
    weights: tuple[float, ...] = eqx.field(static=True)  # of each horizon; they sum to 1
    collision: bool = eqx.field(static=True)  # outputs are then logits of minus the values

    def outputs(self, features: Array, sequence: Array) -> Array:
        """At each horizon, [horizon, ...]."""
        base, state = jnp.split(self.network.head(features), [len(self.weights)], axis=-1)
        return jnp.moveaxis(base, -1, 0) + self.cell(state, sequence)

    def score(self, outputs: Array) -> Array:
        """A sequence's value, as the weighted mean over its horizons."""
        return self.over_horizons(-jax.nn.sigmoid(outputs) if self.collision else outputs)

    def over_horizons(self, values: Array) -> Array:
        weights = jnp.array(self.weights).reshape(-1, *[1] * (values.ndim - 1))
        return (weights * values).sum(0)

    def tried(self, features: Array, obs: Observation, word: Array) -> tuple[Array, Array]:
        """Candidates, and their scores [..., candidate]. An illegal start scores least."""
        sequences = self.search.sequences(self.spec.actions, word)
        scores = self.score(self.outputs(features[..., None, :], sequences))
        if (mask := self.spec.mask(obs)) is not None:
            scores = jnp.where(forbidden(sequences[0], mask[..., None, :]), -jnp.inf, scores)
        return sequences, scores

    def __call__(
        self,
        obs: Observation,
        memory: Array,
        word: Array | int = 0,
        epsilon: Array | float = SAMPLING_EPSILON,
        std: Array | float = SAMPLING_STD,
    ) -> tuple[EpsilonGreedy | Hybrid, Array]:
        features, memory = self.network.features(obs, memory)
        sequences, scores = self.tried(features, obs, jnp.uint32(word))
        actions = self.spec.actions
        if actions.sizes:
            q = scores.reshape(*scores.shape[:-1], math.prod(actions.sizes), -1).max(-1)
            return EpsilonGreedy(actions, q, epsilon, self.spec.mask(obs)), memory
        best = sequences[0][scores.argmax(-1)]
        log_std = jnp.full_like(best, jnp.log(std))
        return Hybrid(actions, best[..., :0], best, log_std, "clip"), memory

    def value(self, obs: Observation, memory: Array) -> Array:
        return self.tried(self.network.features(obs, memory)[0], obs, jnp.uint32(0))[1].max(-1)
