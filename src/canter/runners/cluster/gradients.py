"""A3C's layout: actors send gradients, and a parameter server applies them as they come.

Both run the method's own `update`. The actor keeps a tape of all that it pools. The server runs it
again from that tape, so the compiler drops everything but the step itself.
"""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.device import Program
from canter.core.types import Trajectory
from canter.runners.cluster.actor import Actor, Parcel
from canter.runners.cluster.learner import Learner
from canter.runners.cluster.process import Bulky
from canter.runners.cluster.rounds import Rounds
from canter.runners.cluster.task import shapes_of
from canter.runners.cluster.tracing import padded, playing, read_by, require_taped, taping
from canter.runners.engine import Engine, State, Tally, seed_table


def taped(
    engine: Engine, state: State, carries: Any, rollout: Trajectory, seeds: Array, at: Array
) -> tuple[Any, Any]:
    """The add-ons' carries, and what the server is sent."""
    with taping() as tape:
        state = state._replace(carries=carries)
        state, tally = engine.learn(state, engine.empty_tally(), rollout, seeds, at, once=True)
    return state.carries, (tape, tally.sums, tally.updates)


class GradientActor(Actor):
    def compile_digest(self) -> list[int]:
        engine, shapes, self._seeds = self.engine, self.shapes, seed_table(self.seed)
        self._carries = engine.first_carries(self._seeds)
        rest = self._carries, engine.blank_rollout(shapes), self._seeds, np.int32(0)
        self._read = read = read_by(lambda *args: taped(engine, *args), shapes, *rest)

        def digest(leaves: Any, *rest: Any) -> Any:
            return taped(engine, padded(shapes, read, leaves), *rest)

        leaves = [jax.tree.leaves(shapes)[place] for place in read]
        self._digest = Program(digest, self.device, leaves, *rest).compile().result()
        return read

    def digest(self, weights: dict[int, Any], rollout: Trajectory, iteration: int) -> Any:
        leaves, at = [weights[place] for place in self._read], np.int32(iteration)
        self._carries, sent = self._digest(leaves, self._carries, rollout, self._seeds, at)
        return jax.tree.map(np.asarray, sent)


class ParameterServer(Learner):
    def compile(self) -> None:
        engine, own, seeds, at = self.engine, shapes_of(self.engine), seed_table(0), np.int32(0)
        blank = engine.blank_rollout(own)

        def learned(rollout: Any, state: State, seeds: Array, tape: Any, at: Array) -> Any:
            with playing(tape):
                state = state._replace(carries=engine.first_carries(seeds))
                state, tally = engine.learn(
                    state, engine.empty_tally(), rollout, seeds, at, once=True
                )
            return state.policy, state.learner, tally.gauges

        def apply(state: State, tally: Tally, seeds: Array, sent: Any, at: Array) -> Any:
            policy, learner, gauges = learned(padded(blank, (), ()), state, seeds, sent[0], at)
            new = policy.model, learner, tally.sums + sent[1], tally.updates + sent[2]
            old = state.policy.model, state.learner, tally.sums, tally.updates
            warm = partial(jnp.where, at >= engine.first_due)  # until then, only statistics learn
            model, learner, *counts = jax.tree.map(warm, new, old)
            state = state._replace(policy=policy).moved(model, learner)
            return state, Tally(counts[0], counts[1], gauges), None

        how = own, own.carries, blank, seeds, at
        read_by(lambda *args: taped(engine, *args), *how)
        sent = jax.eval_shape(lambda *args: taped(engine, *args), *how)[1]
        require_taped(learned, blank, own, seeds, sent[0], at)
        self._apply = self.program(apply, sent, at)

    def learn(self, iteration: int, parcel: Parcel) -> Bulky:
        self._apply(parcel.content, np.int32(iteration))
        return self.publish()


class Gradients(Rounds):
    actor_role: ClassVar[type[Actor]] = GradientActor
    learner_role: ClassVar[type[Learner]] = ParameterServer
    takes: ClassVar[set[str]] = {"max_lag"}

    def _learners_engine(self) -> Engine:
        # A gradient that waited in a queue would only grow stale.
        self.options = self.options.replace(queue_size=1, actors_per_update=1)
        return super()._learners_engine()
