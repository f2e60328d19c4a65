"""Behaviour cloning (Pomerleau 1991)."""

from typing import Any, ClassVar

from jax import Array

from canter.agents.actor_critic import Actor
from canter.agents.logged import CloningAgent, cloning_loss
from canter.core.curves import Clock
from canter.core.types import Metrics, Trajectory


class BC(CloningAgent):
    """Offline, for any actions. Learns to act as the log did, and never looks at a reward."""

    improves: ClassVar[bool] = False
    search_space: ClassVar[dict[str, Any]] = {"learning_rate": "log(3e-5, 1e-2)"}

    @property
    def own_addons(self) -> tuple[str, ...]:
        return ("normalize_obs",) if self.normalize else ()

    def init(self, model: Actor) -> Any:
        return self.descent.init(model)

    def update(
        self, model: Actor, state: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Actor, Any, Metrics]:
        batch = self.burnt_in(model, batch)

        def loss(model: Actor) -> tuple[Array, Metrics]:
            each = cloning_loss(model.along(batch), batch)
            loss, priority = self.weighted(batch, each, each)
            return loss, {"cloning_loss": loss, **priority}

        return self.descent.step(loss, model, state, clock)
