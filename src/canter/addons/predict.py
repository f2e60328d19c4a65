"""An auxiliary head that predicts numbers from `info`, such as depth (Mirowski et al. 2017)."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.core.agent import Addon, Agent, Evolving, Model
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.infos import Notes
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count, Weight
from canter.core.spec import Spec
from canter.core.types import INFO, Metrics, Schedule, Trajectory
from canter.nets.layers import MLP
from canter.nets.network import Network
from canter.ops.gradient import Tracked, with_loss
from canter.ops.statistics import Moments

TARGET, SHARE = "$target", "$share"  # in an observation that is learned from: what, and its weight


class Predicting(Network):
    """Any loss that is differentiated through its features has the head's own added."""

    guess: MLP
    error: Tracked

    def features(self, obs: Observation, memory: Array) -> tuple[Array, Array]:
        features, memory = super().features(obs, memory)
        return self._taught(features, obs), memory

    def unroll(self, obs: Observation, memory: Array, first: Array) -> tuple[Array, Array]:
        features, memories = super().unroll(obs, memory, first)
        return self._taught(features, obs), memories

    def _taught(self, features: Array, obs: Observation) -> Array:
        if TARGET not in obs:
            return features
        errors, share = jnp.square(self.guess(features) - obs[TARGET]).mean(-1), obs[SHARE]
        seen = jax.lax.stop_gradient(jnp.sum(errors * (share > 0)))
        tracking = (self.error.value * (share > 0).sum() - seen) / share.size
        tracking = jax.lax.stop_gradient(tracking) * self.error.value
        return with_loss(features, jnp.mean(share * errors) + tracking)


class Predict(Addon):
    """Has each network predict numbers from `info`, from the features that its heads see.

    They are standardised and regressed, where the paper sorts depths into classes.
    """

    key: Annotated[str, FIXED] = "depth"
    size: Annotated[Count, FIXED] = 4  # how many numbers it holds
    width: Annotated[Count, FIXED] = 128
    weight: Weight = 1.0

    @property
    def needs_info(self) -> Notes:
        return ((self.key, self.size),)

    def check_agent(self, agent: Agent, schedule: Schedule) -> None:
        if agent.natural or isinstance(agent, Evolving):
            raise SettingError(
                f"predict adds a term to a loss, and {type(agent).__name__}'s policy does not "
                "simply descend one. Use PPO, A2C, IMPALA or a replay method."
            )

    def init(self, spec: Spec, lanes: int) -> tuple[Moments, Array]:
        return Moments.empty((self.size,)), jnp.zeros((lanes, self.size))

    def wrap(self, model: Model, spec: Spec) -> Model:
        def predicting(network: Any) -> Any:
            if not _is_network(network):
                return network
            guess = MLP([network.size, self.width, self.size], "relu", 0.1, jax.random.key(0))
            return Predicting(**vars(network), guess=guess, error=Tracked(jnp.ones(())))

        if not _networks_of(model):
            raise SettingError("predict needs networks from NeuralAgent.build. Leave it out.")
        return jax.tree.map(predicting, model, is_leaf=_is_network)

    def record(self, carry: Array, rollout: Trajectory) -> tuple[Array, Trajectory]:
        """A step's info tells of its successor, so it moves on to the next row."""
        noted = jnp.concatenate([carry[None], rollout.extras[INFO + self.key]])
        return noted[-1], rollout._replace(extras=rollout.extras | {INFO + self.key: noted[:-1]})

    def relabel(self, stats: Moments, batch: Trajectory) -> Trajectory:
        target = (batch.extras[INFO + self.key] - stats.mean) / jnp.sqrt(stats.variance + 1e-8)
        share = self.weight * (~batch.first & (stats.count > 0))
        return batch._replace(obs=batch.obs | {TARGET: jnp.clip(target, -10, 10), SHARE: share})

    def update(
        self, stats: Moments, carry: Array, rollout: Trajectory, agent: Agent
    ) -> tuple[Moments, Array]:
        # An episode's first row has no target of its own, and the newest stands in for it.
        noted = jnp.where(rollout.first[..., None], carry, rollout.extras[INFO + self.key])
        return stats.add(noted), carry

    def gauges(self, model: Model, carry: Any, clock: Clock) -> Metrics:
        return {"predict_error": _networks_of(model)[0].error.value}


def _is_network(part: Any) -> bool:
    return isinstance(part, Network)


def _networks_of(model: Model) -> list[Any]:
    return [*filter(_is_network, jax.tree.leaves(model, is_leaf=_is_network))]
