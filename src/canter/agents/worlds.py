"""What models of the world share. They train as methods do, and play at random."""

from typing import Annotated, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.replaying import ReplayAgent
from canter.core.agent import Model
from canter.core.curves import Clock, Linear
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count, Natural, Positive, Scheduled
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.features import Sight, image_of
from canter.ops.distributions import Hybrid

# The settings of methods' networks and targets, which these models have no use for.
UNUSED = "hidden activation layer_norm network dropout batch_norm precision memory memory_size"
UNUSED += " memory_layers sequence n_step burn_in prioritized gamma"


class World(Model):
    """Steps are flat batches."""

    sight: Sight = eqx.field(static=True)

    def __call__(self, obs: Observation, memory: Array) -> tuple[Hybrid, Array]:
        spec, lead = self.sight.spec, memory.shape[:-1]
        logits, mean = (
            jnp.zeros((*lead, n)) for n in (sum(spec.actions.sizes), spec.actions.dimensions)
        )
        return Hybrid(spec.actions, logits, mean, mean, "tanh", spec.mask(obs)), memory

    def frames(self, obs: Observation) -> Array:
        """As floats, with channels last."""
        return self.sight.frames(obs)[self.sight.images[0]]

    def errors(self, steps: Trajectory) -> dict[str, Array]:
        """Mean squared errors for each step, of its own and of a baseline's."""
        raise NotImplementedError

    def imagined(self, steps: Trajectory) -> tuple[Array, Array]:
        """The real frames of consecutive steps, and its own."""
        raise NotImplementedError


class WorldAgent(ReplayAgent):
    usual_envs: ClassVar[int] = 32
    has_policy: ClassVar[bool] = False

    buffer_size: Annotated[Count, FIXED] = 50_000
    batch_size: Count = 32
    warmup: Natural = 4096
    updates_per_step: Positive = 1 / 32
    learning_rate: Scheduled = Linear(2e-3, 0)
    max_grad_norm: Positive | None = 1.0

    def check(self, spec: Spec) -> None:
        image_of(spec, type(self).__name__).require_layout()
        for name in UNUSED.split():
            if getattr(self, name) != getattr(WorldAgent, name):
                raise SettingError(f"{type(self).__name__} has no use for {name}. Leave it out.")

    def init(self, model: World) -> Any:
        return self.descent.init(model)

    def loss(self, model: Any, steps: Trajectory, key: Array) -> tuple[Array, Metrics]:
        raise NotImplementedError

    def update(
        self, model: Any, state: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Any, Any, Metrics]:
        steps = jax.tree.map(lambda leaf: leaf[0], batch)
        return self.descent.step(lambda model: self.loss(model, steps, key), model, state, clock)
