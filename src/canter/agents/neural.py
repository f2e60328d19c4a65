"""The settings that all methods with networks share, and the parts that they describe."""

from typing import Annotated, Any, ClassVar

import jax
import optax
from jax import Array

from canter.core.agent import Agent
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Positive, Scheduled, Share, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics
from canter.nets.encoders import Encoder, NetworkMaker
from canter.nets.layers import MLP, Activation, Memory, Recurrent, Stack
from canter.nets.network import Network
from canter.nets.towers import Architecture, Design, Precision
from canter.ops.gradient import Optimizer, Rule


class NetworkAgent(Agent):
    """A method with networks."""

    hidden: Annotated[tuple[Count, ...], FIXED] = (64, 64)
    activation: Annotated[Activation, FIXED] = "relu"
    layer_norm: Annotated[bool, FIXED] = False  # after each hidden layer
    encoder: Annotated[Architecture, FIXED] = "patch"  # of each image, before `hidden`
    network: Annotated[NetworkMaker | None, FIXED] = None  # your own encoder, in place of that
    dropout: Annotated[float, Range(0, 0.99)] | None = None  # after each convolution
    batch_norm: Annotated[bool, FIXED] = False
    precision: Precision = "auto"  # of the encoder: bfloat16 on a GPU, and float32 on a CPU
    memory: Annotated[Memory, FIXED] = None
    memory_size: Annotated[Count, FIXED] = 64
    memory_layers: Annotated[Count, FIXED] = 1

    def check(self, spec: Spec) -> None:
        convolves = spec.images and self.network is None and self.encoder != "flat"
        if not convolves and (self.dropout or self.batch_norm):
            raise SettingError(
                "dropout and batch_norm act in the built-in image encoders, and this run uses "
                "none. Leave them out."
            )
        if self.memory_layers > 1 and not self.memory:
            raise SettingError("memory_layers stacks a memory. Set memory=lstm or gru too.")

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
        design = Design(self.encoder, self.dropout or 0.0, self.batch_norm, self.precision)
        encoder = Encoder.of(spec, fields, design, self.network, keys[0])
        cell: Recurrent | Stack | None = None
        if self.memory_layers > 1:
            cell = Stack(self.memory, encoder.size, self.memory_size, self.memory_layers, keys[1])
        elif self.memory:
            cell = Recurrent(self.memory, encoder.size, self.memory_size, keys[1])
        inputs = Network(encoder, cell, []).size + extra_inputs
        return Network(encoder, cell, [self.head(inputs, outputs, k, gain) for k in keys[2:]])

    def head(self, inputs: int, outputs: int, key: Array, gain: float = 1.0) -> MLP:
        """The `hidden` layers, and then the outputs."""
        return MLP([inputs, *self.hidden, outputs], self.activation, gain, key, self.layer_norm)


class NeuralAgent(NetworkAgent):
    """A method whose networks learn from an optimiser."""

    search_space: ClassVar[dict[str, Any]] = {
        "learning_rate": "log(3e-5, 1e-2)",
        "gamma": "near_one(0.9, 0.999)",
    }

    sequence: Count = 16  # with memory, the steps that gradients flow back through

    optimizer: Annotated[Rule, FIXED] = "adam"
    learning_rate: Scheduled = 3e-4
    momentum: Share = 0.9  # for optimizer="momentum" or "muon"
    adam_epsilon: Positive = 1e-8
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
        rate, decay = self.learning_rate, self.weight_decay
        return Optimizer(
            rule, rate, *clipping, decay, self.momentum, self.adam_epsilon, self.log_norms
        )

    def gauges(self, clock: Clock) -> Metrics:
        gauges = super().gauges(clock)
        if not isinstance(self.optimizer, optax.GradientTransformation):
            gauges["learning_rate"] = clock.read(self.learning_rate)
        return gauges

    def check(self, spec: Spec) -> None:
        super().check(spec)
        finished = isinstance(self.optimizer, optax.GradientTransformation)
        if finished and self.learning_rate != type(self).learning_rate:
            raise SettingError(
                "A finished optax optimizer has its own rate, so learning_rate would be ignored. "
                "Pass the function that makes it, as in optimizer=optax.lion."
            )
