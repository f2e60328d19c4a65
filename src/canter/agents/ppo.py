"""Proximal policy optimisation (Schulman et al. 2017)."""

from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.neural import NeuralAgent
from canter.core.actions import Action
from canter.core.agent import Model
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count, Positive, Scheduled, Share, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Schedule, Trajectory
from canter.nets.layers import MLP, Activation
from canter.nets.network import Network, split_memory
from canter.ops.distributions import Hybrid, Squash
from canter.ops.losses import approximate_kl, clipped_surrogate
from canter.ops.minibatches import into_sequences, minibatch_indices
from canter.ops.returns import gae, next_values
from canter.ops.statistics import Moments, standardize


class ActorCritic(Model):
    actor: Network
    critic: Network | MLP  # only a head, if it shares the actor's encoder and memory
    log_std: Array
    spec: Spec = eqx.field(static=True)
    squash: Squash = eqx.field(static=True)

    @property
    def critic_fields(self) -> tuple[str, ...]:
        return self.actor.unseen(self.spec)

    def distribution(self, features: Array, obs: Observation) -> Hybrid:
        logits, mean = jnp.split(self.actor.head(features), [sum(self.spec.actions.sizes)], axis=-1)
        mask = self.spec.mask(obs)
        return Hybrid(self.spec.actions, logits, mean, self.log_std, self.squash, mask)

    def judge(
        self, obs: Observation, memory: Array, first: Array | None = None
    ) -> tuple[Hybrid, Array, Array]:
        """The policy, value and memory after one step, or given `first` along a sequence."""

        def run(network: Network, memory: Array) -> tuple[Array, Array]:
            if first is None:
                return network.features(obs, memory)
            return network.unroll(obs, memory, first)

        actor_memory, critic_memory = split_memory(memory, self.actor)
        features, memory = run(self.actor, actor_memory)
        policy = self.distribution(features, obs)
        if isinstance(self.critic, MLP):
            return policy, self.critic(features)[..., 0], memory
        features, critic_memory = run(self.critic, critic_memory)
        memory = jnp.concatenate([memory, critic_memory], axis=-1)
        return policy, self.critic.head(features)[..., 0], memory

    def __call__(self, obs: Observation, memory: Array) -> tuple[Hybrid, Array]:
        return self.judge(obs, memory)[::2]

    def value(self, obs: Observation, memory: Array) -> Array:
        return self.judge(obs, memory)[1]

    def with_values_times(self, factor: Array) -> "ActorCritic":
        def last(model: ActorCritic) -> Any:
            critic = model.critic
            return (critic if isinstance(critic, MLP) else critic.heads[0]).layers[-1]

        return eqx.tree_at(last, self, jax.tree.map(lambda weights: weights * factor, last(self)))


class State(NamedTuple):
    optimizer: Any
    targets: Moments


class PPO(NeuralAgent):
    """On-policy, for any action space. The usual first choice when simulation is cheap.

    The critic learns in units of its targets' running size (van Hasselt et al. 2016), so rewards
    of any scale suit the same settings.
    """

    usual_envs: ClassVar[int] = 8
    search_space: ClassVar[dict[str, Any]] = NeuralAgent.search_space | {
        "gae_lambda": "near_one(0.7, 0.99)",
        "clip_range": "uniform(0.1, 0.4)",
        "entropy_weight": "log(1e-5, 0.05)",
        "max_grad_norm": "log(0.3, 5)",
    }

    rollout: Annotated[Count | None, FIXED] = None  # by default, 2048 steps over all environments
    epochs: Count = 10
    minibatches: Count = 16
    gae_lambda: Share = 0.95
    value_lambda: Share | None = None  # of the critic's targets, if not `gae_lambda`
    clip_range: Scheduled = 0.2
    entropy_weight: Scheduled = 0.0
    value_weight: Weight = 0.5
    clip_values: bool = False
    normalize_advantage: bool = True
    scale_values: bool = True
    initial_std: Positive = 1.0  # of continuous actions, where their range is -1 to 1
    squash: Annotated[Squash, FIXED] = "clip"
    critic_keys: Annotated[tuple[str, ...], FIXED] = ()  # observation keys for the critic alone
    share_encoder: Annotated[bool | None, FIXED] = None  # by default, if there are images
    activation: Annotated[Activation, FIXED] = "tanh"
    max_grad_norm: Positive | None = 0.5

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.share_encoder and self.critic_keys:
            raise SettingError("critic_keys needs a critic of its own. Leave out share_encoder.")

    def schedule(self, lanes: int) -> Schedule:
        return Schedule(self.rollout or 16 * max(128 // lanes, 1))

    def model(self, spec: Spec, key: Array) -> ActorCritic:
        actor_key, critic_key = jax.random.split(key)
        outputs = sum(spec.actions.sizes) + spec.actions.dimensions
        actor = self.build(spec, outputs, actor_key, gain=0.01, without=self.critic_keys)
        shared = bool(spec.images) if self.share_encoder is None else self.share_encoder
        if shared and not self.critic_keys:
            critic: Any = self.head(actor.size, 1, critic_key, gain=0.01)
        else:
            critic = self.build(spec, 1, critic_key, gain=0.01)
        log_std = jnp.full(spec.actions.dimensions, jnp.log(self.initial_std), jnp.float32)
        return ActorCritic(actor, critic, log_std, spec, self.squash)

    def init(self, model: ActorCritic) -> State:
        return State(self.descent.init(model), Moments.empty())

    def act(
        self, model: ActorCritic, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        policy, value, memory = model.judge(obs, memory)
        draw = policy.draw(key)
        extras = {"draw": draw.continuous, "log_prob": policy.log_prob(draw)}
        if model.spec.images:  # a small critic is quicker in one batch, after the rollout
            extras["value"] = value
        return policy.squashed(draw), memory, extras

    def update(
        self, model: ActorCritic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[ActorCritic, State, Metrics]:
        def ahead(steps: Trajectory) -> Array:
            return model.value(steps.next_obs, model(steps.obs, steps.memory)[1])

        value = batch.extras["value"] if model.spec.images else model.value(batch.obs, batch.memory)
        estimate = partial(gae, batch, value, next_values(batch, value, ahead), self.gamma)
        advantage = estimate(self.gae_lambda)
        target = value + (advantage if self.value_lambda is None else estimate(self.value_lambda))
        targets = state.targets.add(target)
        unit = targets.magnitude() if self.scale_values else jnp.float32(1)
        data = into_sequences((batch, advantage, value / unit, target / unit), self.span)

        def descend(carry: tuple[ActorCritic, Any], index: Array) -> tuple[Any, Metrics]:
            minibatch = jax.tree.map(lambda leaf: leaf[:, index], data)
            model, optimizer, metrics = self.descent.step(
                lambda model: self.loss(model, clock, *minibatch), *carry, clock
            )
            return (model, optimizer), metrics

        indices = minibatch_indices(key, data[1].shape[1], self.epochs, self.minibatches)
        carry = model.with_values_times(1 / unit), state.optimizer
        (model, optimizer), metrics = jax.lax.scan(descend, carry, indices)
        return model.with_values_times(unit), State(optimizer, targets), metrics

    def loss(
        self,
        model: ActorCritic,
        clock: Clock,
        batch: Trajectory,
        advantage: Array,
        old_value: Array,
        target: Array,
    ) -> tuple[Array, Metrics]:
        policy, value, _ = model.judge(batch.obs, batch.memory[0], batch.first)
        draw = Action(batch.action.discrete, batch.extras["draw"])
        log_ratio = policy.log_prob(draw) - batch.extras["log_prob"]
        if self.normalize_advantage:
            advantage = standardize(advantage)
        clip = clock.read(self.clip_range)
        policy_loss = clipped_surrogate(log_ratio, advantage, clip).mean()
        entropy = policy.entropy().mean()

        error = (value - target) ** 2
        if self.clip_values:
            near = jnp.clip(value, old_value - clip, old_value + clip)
            error = jnp.maximum(error, (near - target) ** 2)
        value_loss = error.mean()

        bonus = clock.read(self.entropy_weight) * entropy
        return policy_loss + self.value_weight * value_loss - bonus, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": approximate_kl(log_ratio).mean(),
        }
