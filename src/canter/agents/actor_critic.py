"""What policy-gradient methods share: a stochastic actor, and a critic of states."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.neural import NetworkAgent, NeuralAgent
from canter.core.actions import Action
from canter.core.agent import Model
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count, Natural, Positive, Scheduled
from canter.core.spec import Spec
from canter.core.types import Schedule, Trajectory
from canter.nets.layers import MLP, Activation
from canter.nets.network import Network, split_memory
from canter.ops.distributions import Hybrid, Squash
from canter.ops.returns import next_values
from canter.ops.statistics import Moments


class Actor(Model):
    actor: Network
    log_std: Array
    spec: Spec = eqx.field(static=True)
    squash: Squash = eqx.field(static=True)

    def distribution(self, features: Array, obs: Observation) -> Hybrid:
        logits, mean = jnp.split(self.actor.head(features), [sum(self.spec.actions.sizes)], axis=-1)
        mask = self.spec.mask(obs)
        return Hybrid(self.spec.actions, logits, mean, self.log_std, self.squash, mask)

    def along(self, batch: Trajectory) -> Hybrid:
        """The policy at each step of a batch of sequences."""
        memory, _ = split_memory(batch.memory[0], self.actor)
        return self.distribution(self.actor.unroll(batch.obs, memory, batch.first)[0], batch.obs)

    def __call__(self, obs: Observation, memory: Array) -> tuple[Hybrid, Array]:
        features, memory = self.actor.features(obs, memory)
        return self.distribution(features, obs), memory


class ActorCritic(Actor):
    critic: Network | MLP  # only a head, if it shares the actor's encoder and memory

    @property
    def critic_fields(self) -> tuple[str, ...]:
        return self.actor.unseen(self.spec)

    def outputs(
        self, obs: Observation, memory: Array, first: Array | None = None
    ) -> tuple[Hybrid, Array, Array]:
        """The policy, critic's outputs and memory after a step, or given `first` a sequence."""

        def run(network: Network, memory: Array) -> tuple[Array, Array]:
            if first is None:
                return network.features(obs, memory)
            return network.unroll(obs, memory, first)

        actor_memory, critic_memory = split_memory(memory, self.actor)
        features, memory = run(self.actor, actor_memory)
        policy = self.distribution(features, obs)
        if isinstance(self.critic, MLP):
            return policy, self.critic(features), memory
        features, critic_memory = run(self.critic, critic_memory)
        return policy, self.critic.head(features), jnp.concatenate([memory, critic_memory], axis=-1)

    def judge(
        self, obs: Observation, memory: Array, first: Array | None = None
    ) -> tuple[Hybrid, Array, Array]:
        """The policy, the value and the memory."""
        policy, outputs, memory = self.outputs(obs, memory, first)
        return policy, outputs[..., 0], memory

    def __call__(self, obs: Observation, memory: Array) -> tuple[Hybrid, Array]:
        return self.outputs(obs, memory)[::2]

    def value(self, obs: Observation, memory: Array) -> Array:
        return self.judge(obs, memory)[1]

    def with_values_times(self, factor: Array) -> "ActorCritic":
        if isinstance(critic := self.critic, MLP):
            return replace(self, critic=critic.times(factor))
        return replace(self, critic=critic.with_head(critic.heads[0].times(factor)))


class ActorAgent(NetworkAgent):
    """A method whose actor gives a distribution over any action space."""

    initial_std: Positive = 1.0  # of continuous actions, where their range is -1 to 1
    squash: Annotated[Squash, FIXED] = "clip"
    activation: Annotated[Activation, FIXED] = "tanh"

    def actor(self, spec: Spec, key: Array, without: tuple[str, ...] = ()) -> Actor:
        outputs = sum(spec.actions.sizes) + spec.actions.dimensions
        network = self.build(spec, outputs, key, gain=0.01, without=without)
        log_std = jnp.full(spec.actions.dimensions, jnp.log(self.initial_std), jnp.float32)
        return Actor(network, log_std, spec, self.squash)

    def model(self, spec: Spec, key: Array) -> Any:
        return self.actor(spec, key)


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
            return Schedule(self.rollout)
        rate = (1 + self.replay_ratio) / (lanes * self.rollout)
        return Schedule(self.rollout, self.buffer_size, lanes, self.rollout, rate, fresh=True)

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
