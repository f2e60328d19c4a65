"""A probabilistic ensemble (Chua et al. 2018), which predicts numbers and whether events occur."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from canter.core.curves import Clock
from canter.core.types import Metrics
from canter.nets.layers import MLP
from canter.ops.gradient import Optimizer
from canter.ops.statistics import Moments

LOG_STD = -5.0, 0.5  # its soft bounds, for numbers of unit deviation
FARTHEST = 10.0  # deviations of an input, so that a model fed its own outputs cannot explode


class Ensemble(NamedTuple):
    """Each member gives a Gaussian for each number, and a probability for each event.

    Batches are flat, [row, column], and in any units. Their rows are dealt out to the members, so
    the cost is that of one network, and each member learns from minibatches of its own.
    """

    members: MLP  # stacked along a first axis
    inputs: Moments
    numbers: Moments
    optimizer: Any

    @classmethod
    def of(
        cls,
        members: int,
        inputs: int,
        hidden: Sequence[int],
        numbers: int,
        events: int,
        descent: Optimizer,
        key: Array,
    ) -> Ensemble:
        sizes = [inputs, *hidden, 2 * numbers + events]
        stack = jax.vmap(lambda key: MLP(sizes, "silu", 0.1, key))(jax.random.split(key, members))
        return cls(stack, Moments.empty((inputs,)), Moments.empty((numbers,)), descent.init(stack))

    def predict(self, inputs: Array, first: Array | int = 0) -> tuple[Array, Array, Array]:
        """The means and log deviations of standardised numbers, and the logits of events.

        Row `i` is answered by member `(first + i) % members`.
        """
        count, (rows, width) = len(self.members.layers[0].bias), inputs.shape
        x = jnp.clip(_standard(inputs, self.inputs), -FARTHEST, FARTHEST)
        x = jnp.pad(x, ((0, -rows % count), (0, 0))).reshape(-1, count, width).swapaxes(0, 1)
        y = jax.vmap(MLP.__call__)(self.members, jnp.roll(x, first, axis=0))
        y = jnp.roll(y, -first, axis=0).swapaxes(0, 1).reshape(-1, y.shape[-1])[:rows]
        size, (low, high) = len(self.numbers.mean), LOG_STD
        mean, spread, logits = jnp.split(y, [size, 2 * size], axis=-1)
        return mean, low + (high - low) * jax.nn.sigmoid(spread + 2), logits

    def sample(self, inputs: Array, key: Array) -> tuple[Array, Array]:
        """Each row's numbers and events, from a random member."""
        keys, count = jax.random.split(key, 3), len(self.members.layers[0].bias)
        mean, log_std, logits = self.predict(inputs, jax.random.randint(keys[0], (), 0, count))
        drawn = mean + jnp.exp(log_std) * jax.random.normal(keys[1], mean.shape)
        events = jax.random.bernoulli(keys[2], jax.nn.sigmoid(logits))
        return self.numbers.mean + _deviation(self.numbers) * drawn, events

    def fitted(
        self, inputs: Array, numbers: Array, events: Array, descent: Optimizer, clock: Clock
    ) -> tuple[Ensemble, Metrics]:
        """After one step up the likelihood of a batch."""
        scaled = self._replace(inputs=self.inputs.add(inputs), numbers=self.numbers.add(numbers))
        goal = _standard(numbers, scaled.numbers)

        def loss(members: MLP) -> tuple[Array, Metrics]:
            mean, log_std, logits = scaled._replace(members=members).predict(inputs)
            gaussian = 0.5 * ((goal - mean) * jnp.exp(-log_std)) ** 2 + log_std
            # Unweighted, rows that are fitted well drown out the rest (Seitzer et al. 2022).
            weight = jax.lax.stop_gradient(jnp.exp(log_std))
            event_loss = optax.sigmoid_binary_cross_entropy(logits, 1.0 * events).mean()
            return jnp.mean(weight * gaussian) + event_loss, {
                "model_error": jnp.mean((goal - mean) ** 2),
                "model_std": weight.mean(),
                "model_event_loss": event_loss,
            }

        members, optimizer, metrics = descent.step(
            loss, self.members, self.optimizer, clock, "model"
        )
        return scaled._replace(members=members, optimizer=optimizer), metrics


def _deviation(moments: Moments) -> Array:
    return jnp.sqrt(moments.variance + 1e-10)


def _standard(values: Array, moments: Moments) -> Array:
    return (values - moments.mean) / _deviation(moments)
