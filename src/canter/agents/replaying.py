"""What methods that learn action values from a replay share."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.neural import NeuralAgent
from canter.core.agent import Model
from canter.core.curves import Clock, Curve
from canter.core.errors import SettingError
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Natural, Positive, Share, Weight
from canter.core.spec import Spec
from canter.core.types import PRIORITY, WEIGHT, Metrics, Schedule, Trajectory
from canter.nets.network import Network
from canter.ops.returns import at_times, n_step


class ReplayAgent(NeuralAgent):
    buffer_size: Annotated[Count, FIXED] = 1_000_000
    batch_size: Count = 256  # in steps; with memory, they come as sequences
    warmup: Natural = 1000  # steps of random actions before the first update
    updates_per_step: Positive = 1.0
    rollout: Annotated[Count, FIXED] = 1  # steps in each environment between rounds of updates
    n_step: Count = 1
    sequence: Count = 8
    burn_in: Natural = 0  # steps before each sequence that only refresh its stored memory

    prioritized: Annotated[bool, FIXED] = False
    priority_exponent: Annotated[Share, FIXED] = 0.6
    priority_floor: Weight = 0.0  # added to each error
    importance_exponent: Annotated[float | Curve, Range(0, 1)] = 0.4

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.burn_in and not self.memory:
            raise SettingError(
                "burn_in refreshes a memory. Set memory=gru or lstm, or leave it out."
            )

    def schedule(self, lanes: int) -> Schedule:
        return Schedule(
            self.rollout,
            self.buffer_size,
            batch=max(self.batch_size // self.span, 1),
            window=self.burn_in + self.span + self.n_step - 1,
            updates_per_step=self.updates_per_step,
            warmup=self.warmup,
            prioritized=self.prioritized,
        )

    def priority_exponents(self, clock: Clock) -> tuple[Any, Any]:
        return self.priority_exponent, clock.read(self.importance_exponent)

    def burnt_in(self, model: Model, batch: Trajectory) -> Trajectory:
        """The steps after `burn_in`, from the memory that today's networks would have by then."""
        if not self.burn_in:
            return batch

        def step(memory: Array, row: Trajectory) -> tuple[Array, None]:
            return model(row.obs, jnp.where(row.first[:, None], 0.0, memory))[1], None

        early = jax.tree.map(lambda leaf: leaf[: self.burn_in], batch)
        rest = jax.tree.map(lambda leaf: leaf[self.burn_in :], batch)
        return rest._replace(
            memory=rest.memory.at[0].set(jax.lax.scan(step, batch.memory[0], early)[0])
        )

    def without_tail(self, batch: Trajectory) -> Trajectory:
        """The steps that are learned from. The rest of a window only serves their targets."""
        return jax.tree.map(lambda leaf: leaf[: self.span], batch)

    def weighted(self, batch: Trajectory, loss: Array, error: Array) -> tuple[Array, Metrics]:
        """The mean of each step's `loss` under importance weights, and priorities from its `error`.

        A sequence's priority is mostly its largest error (Kapturowski et al. 2019).
        """
        priority = 0.9 * jnp.abs(error).max(0) + 0.1 * jnp.abs(error).mean(0) + self.priority_floor
        return jnp.mean(batch.extras.get(WEIGHT, 1.0) * loss), {PRIORITY: priority}


def features_after(network: Network, batch: Trajectory, memory: Array, last: Array) -> Array:
    """The features of the successor of each window's step `last`, from its first `memory`."""
    _, memories = network.unroll(batch.obs, memory, batch.first)
    return network.features(*at_times((batch.next_obs, memories), last))[0]


def value_targets(agent: ReplayAgent, critic: Network, batch: Trajectory, memory: Array) -> Array:
    """n-step returns, which end on a critic of states."""
    reward, discount, last = n_step(batch, agent.gamma, agent.n_step)
    return reward + discount * critic.head(features_after(critic, batch, memory, last))[..., 0]
