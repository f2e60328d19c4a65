"""Twin delayed policy gradients (Fujimoto et al. 2018), with DDPG and TD3+BC as presets."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.action_values import ActorAndQ, q_loss
from canter.agents.logged import OfflineAgent
from canter.agents.needs import require_bounded
from canter.agents.replaying import ReplayAgent, features_after
from canter.core.actions import Action
from canter.core.curves import Clock, Curve
from canter.core.observations import Observation
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Scheduled, Share, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.layers import MLP
from canter.nets.network import Network, split_memory
from canter.nets.noisy import Perturbed
from canter.ops.distributions import Hybrid
from canter.ops.gradient import blend, layer_norms
from canter.ops.returns import n_step
from canter.ops.sparse import when

Noise = Annotated[Literal["gaussian", "ou", "parameter"], FIXED]
SAMPLING_STD = 0.1  # of a trained policy that is asked to sample


class Deterministic(ActorAndQ):
    def distribution(self, features: Array) -> Hybrid:
        mean = jnp.tanh(self.actor.head(features))
        log_std = jnp.full_like(mean, math.log(SAMPLING_STD))
        return Hybrid(self.spec.actions, mean[..., :0], mean, log_std, "clip")


class State(NamedTuple):
    target: Deterministic
    actor_optimizer: Any
    critic_optimizer: Any
    updates: Array
    actor_loss: Array  # at the actor's last step
    perturbed: Perturbed | None


class TD3(ReplayAgent):
    """Off-policy, for bounded continuous actions, with a deterministic actor.

    All noise is measured on actions scaled to [-1, 1].
    """

    search_space: ClassVar[dict[str, Any]] = ReplayAgent.search_space | {
        "tau": "log(0.002, 0.05)",
        "noise_std": "log(0.05, 0.5)",
    }

    critics: Annotated[Count, FIXED] = 2  # a target takes the least of their values
    policy_delay: Count = 2  # updates for each step of the actor and the target networks
    target_noise: Weight = 0.2
    target_clip: Weight = 0.5
    tau: Share = 0.005
    action_penalty: Weight = 0.0  # of the mean squared action
    alpha: Weight | None = None  # if set, the actor also clones, and this is the weight of values

    noise: Noise = "gaussian"
    noise_std: Scheduled = 0.1  # for parameter noise, the change in actions that it aims for
    ou_theta: Share = 0.15  # the share of Ornstein-Uhlenbeck noise that fades at each step
    perturb_every: Count = 50  # updates
    epsilon: Annotated[float | Curve, Range(0, 1)] = 0.0  # the share of uniformly random actions

    critic_keys: Annotated[tuple[str, ...], FIXED] = ()  # observation keys for the critic alone
    hidden: Annotated[tuple[Count, ...], FIXED] = (256, 256)
    learning_rate: Scheduled = 1e-3

    def check(self, spec: Spec) -> None:
        super().check(spec)
        require_bounded(self, spec)

    def model(self, spec: Spec, key: Array) -> Deterministic:
        actor_key, critic_key = jax.random.split(key)
        size = spec.actions.dimensions
        actor = self.build(spec, size, actor_key, gain=0.01, without=self.critic_keys)
        critic = self.build(spec, 1, critic_key, heads=self.critics, extra_inputs=size)
        return Deterministic(actor, critic, spec)

    def init(self, model: Deterministic) -> State:
        optimizers = self.descent.init(model.actor), self.descent.init(model.critic)
        perturbed = Perturbed.of(model.actor.heads[0]) if self.noise == "parameter" else None
        return State(model, *optimizers, jnp.int32(0), jnp.float32(0), perturbed)

    def explorer(self, model: Deterministic, state: State) -> Deterministic:
        if state.perturbed is None:
            return model
        return replace(model, actor=model.actor.with_head(state.perturbed.head))

    def noise_size(self, spec: Spec) -> int:
        return spec.actions.dimensions if self.noise == "ou" else 0

    def act(
        self, model: Deterministic, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        memory, drift = jnp.split(memory, [model.memory_size], axis=-1)
        policy, memory = model(obs, memory)
        draws = jax.random.normal(key, (3, *policy.mean.shape))
        noise = (self.noise != "parameter") * clock.read(self.noise_std) * draws[0]
        if self.noise == "ou":
            noise = drift = (1 - self.ou_theta) * drift + noise
        uniform = jax.lax.erf(draws[1:] / math.sqrt(2))  # from -1 to 1
        random = (clock.step < self.warmup) | (uniform[0, :, :1] < 2 * clock.read(self.epsilon) - 1)
        chosen = jnp.where(random, uniform[1], jnp.clip(policy.mean + noise, -1, 1))
        return Action(policy.mode().discrete, chosen), jnp.concatenate([memory, drift], -1), {}

    def targets(self, target: Deterministic, batch: Trajectory, key: Array) -> Array:
        reward, discount, last = n_step(batch, self.gamma, self.n_step)
        actor_memory, critic_memory = split_memory(batch.memory[0], target.actor)
        action = target.distribution(features_after(target.actor, batch, actor_memory, last)).mean
        noise = self.target_noise * jax.random.normal(key, action.shape)
        action = jnp.clip(action + jnp.clip(noise, -self.target_clip, self.target_clip), -1, 1)
        situation = features_after(target.critic, batch, critic_memory, last)
        return reward + discount * target.critic.head(situation, action).min(-1)

    def update(
        self, model: Deterministic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Deterministic, State, Metrics]:
        (target_key, noise_key), batch = jax.random.split(key), self.burnt_in(model, batch)
        target = self.targets(state.target, batch, target_key)
        batch = self.without_tail(batch)
        actor_memory, critic_memory = split_memory(batch.memory[0], model.actor)
        critic_loss = partial(q_loss, self, batch, critic_memory, target)
        critic, critic_optimizer, metrics = self.descent.step(
            critic_loss, model.critic, state.critic_optimizer, clock, "critic"
        )

        def actions(actor: Network) -> Array:
            features, _ = actor.unroll(batch.obs, actor_memory, batch.first)
            return replace(model, actor=actor).distribution(features).mean

        def actor_loss(actor: Network) -> tuple[Array, Metrics]:
            action, (situation, _) = (
                actions(actor),
                critic.unroll(batch.obs, critic_memory, batch.first),
            )
            q = critic.with_head(critic.heads[0]).head(situation, action)
            gain = q.mean()
            if self.alpha is not None:  # Fujimoto and Gu 2021, eqs. 3 and 5
                weight = self.alpha / jax.lax.stop_gradient(jnp.abs(q).mean() + 1e-8)
                gain = weight * gain - jnp.mean((action - batch.action.continuous) ** 2)
            loss = self.action_penalty * jnp.mean(action**2) - gain
            return loss, {"actor_loss": jnp.float32(loss)}

        def improve(carry: Any) -> Any:
            actor, optimizer, target, _ = carry
            actor, optimizer, found = self.descent.step(
                actor_loss, actor, optimizer, clock, "actor"
            )
            return (
                actor,
                optimizer,
                blend(target, replace(model, actor=actor, critic=critic), self.tau),
                found,
            )

        norms = layer_norms("gradient", {"actor": model.actor}) if self.log_norms else {}
        held = dict.fromkeys(norms, jnp.float32(0)) | {"actor_loss": state.actor_loss}
        carry, due = (
            (model.actor, state.actor_optimizer, state.target, held),
            state.updates % self.policy_delay == 0,
        )
        actor, actor_optimizer, target_model, found = (
            when(due, improve, carry) if self.policy_delay > 1 else improve(carry)
        )
        metrics |= found | {name: self.policy_delay * found[name] for name in norms}  # means of all

        if perturbed := state.perturbed:

            def too_far(head: MLP) -> Array:
                change = actions(actor.with_head(head)) - actions(actor)
                return jnp.sqrt(jnp.mean(change**2)) > clock.read(self.noise_std)

            due = state.updates % self.perturb_every == 0
            perturbed = perturbed.redrawn(due, actor.heads[0], too_far, noise_key)
            metrics["noise_scale"] = perturbed.scale
        optimizers = actor_optimizer, critic_optimizer
        state = State(target_model, *optimizers, state.updates + 1, found["actor_loss"], perturbed)
        return replace(model, actor=actor, critic=critic), state, metrics


class DDPG(TD3):
    """TD3 with one critic, no delay and no smoothing, under Ornstein-Uhlenbeck noise."""

    critics: Annotated[Count, FIXED] = 1
    policy_delay: Count = 1
    target_noise: Weight = 0.0
    noise: Noise = "ou"


class TD3BC(OfflineAgent, TD3):
    """Offline, for bounded continuous actions. TD3 whose actor stays near the logged actions."""

    search_space: ClassVar[dict[str, Any]] = ReplayAgent.search_space | {"alpha": "log(1, 100)"}

    alpha: Weight | None = 2.5
    tau: Share = 0.01
