"""The settings, acting and estimates that policy-gradient methods share."""

from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.actor_critic import ActorAgent, ActorCritic
from canter.agents.neural import NeuralAgent
from canter.core.actions import Action
from canter.core.agent import Model
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count, Natural, Positive, Scheduled
from canter.core.spec import Spec
from canter.core.types import Schedule, Trajectory
from canter.nets.layers import Activation
from canter.ops.distributions import Hybrid
from canter.ops.minibatches import into_sequences
from canter.ops.returns import gae, next_values
from canter.ops.statistics import Moments, standardize

USUAL_LAG = 4


class PolicyGradient(NeuralAgent, ActorAgent):
    usual_envs: ClassVar[int] = 8
    search_space: ClassVar[dict[str, Any]] = NeuralAgent.search_space | {
        "entropy_weight": "log(1e-5, 0.05)",
        "max_grad_norm": "log(0.3, 5)",
    }

    rollout: Annotated[Count | None, FIXED] = None  # by default, 2048 steps over all environments
    entropy_weight: Scheduled = 0.0
    activation: Annotated[Activation, FIXED] = "tanh"
    max_grad_norm: Positive | None = 0.5

    def schedule(self, lanes: int) -> Schedule:
        return Schedule(self.rollout or 16 * max(128 // lanes, 1))

    def act(
        self, model: Any, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        policy, memory = model(obs, memory)
        draw = policy.draw(key)
        return (
            policy.squashed(draw),
            memory,
            {"draw": draw.continuous, "log_prob": policy.log_prob(draw)},
        )


class State(NamedTuple):
    optimizer: Any
    targets: Moments


class CriticAgent(PolicyGradient):
    """The critic learns in units of its targets' running size (van Hasselt et al. 2016), so rewards
    of any scale suit the same settings.
    """

    scale_values: bool = True
    critic_keys: Annotated[tuple[str, ...], FIXED] = ()  # observation keys for the critic alone
    share_encoder: Annotated[bool | None, FIXED] = None  # by default, if there are images

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.share_encoder and self.critic_keys:
            raise SettingError("critic_keys needs a critic of its own. Leave out share_encoder.")

    def model(self, spec: Spec, key: Array) -> Any:
        return ActorCritic(**self.parts(spec, key, 1))

    def parts(self, spec: Spec, key: Array, outputs: int) -> dict[str, Any]:
        """The fields of an `ActorCritic`."""
        actor_key, critic_key = jax.random.split(key)
        actor = self.actor(spec, actor_key, self.critic_keys)
        shared = bool(spec.images) if self.share_encoder is None else self.share_encoder
        if shared and not self.critic_keys:
            return vars(actor) | {"critic": self.head(actor.actor.size, outputs, critic_key, 0.01)}
        return vars(actor) | {"critic": self.build(spec, outputs, critic_key, gain=0.01)}

    def init(self, model: Any) -> Any:
        return State(self.descent.init(model), Moments.empty())

    def act(
        self, model: Any, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        action, after, extras = super().act(model, obs, memory, key, clock)
        if model.spec.images:  # a small critic is quicker in one batch, after the rollout
            extras["value"] = model.value(obs, memory)
        return action, after, extras

    def values(self, model: ActorCritic, batch: Trajectory) -> tuple[Array, Array]:
        """Those of the steps of a rollout that this model acted in, and of their successors."""
        value = batch.extras["value"] if model.spec.images else model.value(batch.obs, batch.memory)
        return value, values_after(model, batch, value)

    def estimates(
        self, model: ActorCritic, targets: Moments, batch: Trajectory, lam: float, standard: bool
    ) -> tuple[tuple[Trajectory, Array, Array], Moments, Array]:
        """A rollout as sequences, with its advantages and the critic's targets in the critic's
        unit; the targets' new moments; and that unit. `standard` advantages are standardised.
        """
        value, next_value = self.values(model, batch)
        advantage = gae(batch, value, next_value, self.gamma, lam)
        targets = targets.add(value + advantage)
        unit = self.unit(targets)
        data = (
            batch,
            standardize(advantage) if standard else advantage / unit,
            (value + advantage) / unit,
        )
        return into_sequences(data, self.span), targets, unit

    def unit(self, targets: Moments) -> Array:
        return targets.magnitude() if self.scale_values else jnp.float32(1)


class CorrectedAgent(CriticAgent):
    """Learns from each rollout, and then, with corrections, from `replay_ratio` older ones.

    With memory, gradients flow back through a whole rollout.
    """

    rollout: Annotated[Count, FIXED] = 20
    replay_ratio: Annotated[Natural, FIXED] = 0
    buffer_size: Annotated[Count, FIXED] = 50_000
    learning_rate: Scheduled = 1e-3

    def schedule(self, lanes: int) -> Schedule:
        if not self.replay_ratio:
            return Schedule(self.rollout, lag=USUAL_LAG)
        rate = (1 + self.replay_ratio) / (lanes * self.rollout)
        replay = self.buffer_size, lanes, self.rollout, rate
        return Schedule(self.rollout, *replay, fresh=True, lag=USUAL_LAG)

    act = PolicyGradient.act  # it keeps no values, which would be stale


def values_after(model: Model, batch: Trajectory, value: Array) -> Array:
    """The value of each step's successor, given that of each step."""
    return next_values(
        batch, value, lambda at: model.value(at.next_obs, model(at.obs, at.memory)[1])
    )


def log_prob_of(policy: Hybrid, batch: Trajectory) -> Array:
    """That of the draws that a batch's actions came from."""
    return policy.log_prob(Action(batch.action.discrete, batch.extras["draw"]))


def actor_critic_loss(
    agent: Any, clock: Clock, data: tuple[Trajectory, Array, Array], model: ActorCritic
) -> tuple[Array, dict[str, Array]]:
    """The plain policy gradient, the critic's squared error, and an entropy bonus."""
    batch, advantage, target = data
    policy, value, _ = model.judge(batch.obs, batch.memory[0], batch.first)
    policy_loss = -jnp.mean(advantage * log_prob_of(policy, batch))
    value_loss, entropy = jnp.mean((value - target) ** 2), policy.entropy().mean()
    metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    bonus = clock.read(agent.entropy_weight) * entropy
    return policy_loss + agent.value_weight * value_loss - bonus, metrics
