"""The settings that all methods with networks share, and the parts that they describe."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import optax
from jax import Array

from canter.core.agent import Agent
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.settings import FIXED, Count, Positive, Scheduled, Share, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics
from canter.nets.encoders import Encoder, NetworkMaker
from canter.nets.layers import MLP, Activation, Memory, Recurrent
from canter.nets.network import Network
from canter.ops.gradient import Optimizer


class NeuralAgent(Agent):
    hidden: Annotated[tuple[Count, ...], FIXED] = (64, 64)
    activation: Annotated[Activation, FIXED] = "relu"
    network: Annotated[NetworkMaker | None, FIXED] = None  # your own encoder, before `hidden`
    memory: Annotated[Memory, FIXED] = None
    memory_size: Annotated[Count, FIXED] = 64
    sequence: Count = 16  # with memory, the steps that gradients flow back through

    optimizer: Annotated[Callable[..., Any] | str | optax.GradientTransformation, FIXED] = "adam"
    learning_rate: Scheduled = 3e-4
    momentum: Share = 0.9  # for optimizer="momentum"
    weight_decay: Weight | None = None
    max_grad_norm: Positive | None = None
    max_grad_value: Positive | None = None

    @property
    def span(self) -> int:
        """How many steps in a row the networks learn from at once."""
        return self.sequence if self.memory else 1

    @property
    def descent(self) -> Optimizer:
        clipping = self.max_grad_norm, self.max_grad_value
        rule = self.optimizer.lower() if isinstance(self.optimizer, str) else self.optimizer
        return Optimizer(rule, self.learning_rate, *clipping, self.weight_decay, self.momentum)

    def gauges(self, clock: Clock) -> Metrics:
        gauges = super().gauges(clock)
        if not isinstance(self.optimizer, optax.GradientTransformation):
            gauges["learning_rate"] = clock.read(self.learning_rate)
        return gauges

    def check(self, spec: Spec) -> None:
        finished = isinstance(self.optimizer, optax.GradientTransformation)
        if finished and self.learning_rate != type(self).learning_rate:
            raise SettingError(
                "A finished optax optimizer has its own rate, so learning_rate would be ignored. "
                "Pass the function that makes it, as in optimizer=optax.lion."
            )

    def build(
        self,
        spec: Spec,
        outputs: int,
        key: Array,
        *,
        gain: float = 1.0,
        heads: int = 1,
        extra_inputs: int = 0,
        without: tuple[str, ...] = (),
    ) -> Network:
        """A network with these settings, which does not see the observation keys `without`."""
        hidden = spec.obs.under(without)
        fields = tuple(field for field in spec.obs.fields if field.name not in hidden)
        if not fields:
            raise SettingError("critic_keys hides every key from the actor. Leave it at least one.")
        keys = jax.random.split(key, 2 + heads)
        encoder, cell = Encoder(fields, self.network, keys[0]), None
        if self.memory:
            cell = Recurrent(self.memory, encoder.size, self.memory_size, keys[1])
        features = 2 * self.memory_size if self.memory else encoder.size
        sizes = [features + extra_inputs, *self.hidden, outputs]
        return Network(encoder, cell, [MLP(sizes, self.activation, gain, k) for k in keys[2:]])
