"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.action_values import SoftActorCritic, q_loss
from canter.agents.needs import require_bounded
from canter.agents.replaying import ReplayAgent, features_after
from canter.core.actions import Action
from canter.core.curves import Clock
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count, Positive, Share
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.network import Network, split_memory
from canter.ops.gradient import Optimizer, blend
from canter.ops.returns import n_step


class State(NamedTuple):
    target: Network
    log_temperature: Array
    actor_optimizer: Any
    critic_optimizer: Any
    temperature_optimizer: Any


class SAC(ReplayAgent):
    """Off-policy, for bounded continuous actions. The usual choice when steps are costly.

    With `n_step` above 1, only the last step of a target gets its entropy bonus.
    """

    search_space: ClassVar[dict[str, Any]] = ReplayAgent.search_space | {
        "tau": "log(0.002, 0.05)",
        "temperature": "log(0.05, 2)",
    }

    tau: Share = 0.005  # how far the target critic moves at each update
    temperature: Annotated[Positive, FIXED] = 1.0  # the first, if it is learned
    learn_temperature: bool = True
    target_entropy: float | None = None  # by default, minus the number of dimensions
    squash: Annotated[Literal["tanh", "softsign"], FIXED] = "tanh"
    critic_keys: Annotated[tuple[str, ...], FIXED] = ()  # observation keys for the critic alone
    hidden: Annotated[tuple[Count, ...], FIXED] = (256, 256)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        require_bounded(self, spec)

    def model(self, spec: Spec, key: Array) -> SoftActorCritic:
        actor_key, critic_key = jax.random.split(key)
        size = spec.actions.dimensions
        actor = self.build(spec, 2 * size, actor_key, gain=0.01, without=self.critic_keys)
        critic = self.build(spec, 1, critic_key, heads=2, extra_inputs=size)
        return SoftActorCritic(actor, critic, spec, self.squash)

    @property
    def tuner(self) -> Optimizer:
        """The temperature's optimiser: no decay, clipping or rule that is meant for matrices."""
        return Optimizer("adam", self.learning_rate)

    def init(self, model: SoftActorCritic) -> State:
        log_temperature = jnp.log(self.temperature) * jnp.ones(())
        optimizers = self.descent.init(model.actor), self.descent.init(model.critic)
        return State(model.critic, log_temperature, *optimizers, self.tuner.init(log_temperature))

    def act(
        self, model: SoftActorCritic, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        policy, memory = model(obs, memory)
        discrete, chosen = policy.sample(key)
        random = jax.random.uniform(key, chosen.shape, minval=-1, maxval=1)
        return Action(discrete, jnp.where(clock.step < self.warmup, random, chosen)), memory, {}

    def targets(self, model: SoftActorCritic, state: State, batch: Trajectory, key: Array) -> Array:
        reward, discount, last = n_step(batch, self.gamma, self.n_step)
        actor_memory, critic_memory = split_memory(batch.memory[0], model.actor)
        policy = model.distribution(features_after(model.actor, batch, actor_memory, last))
        action, log_prob = policy.sample_with_log_prob(key)
        situation = features_after(state.target, batch, critic_memory, last)
        q = state.target.head(situation, action.continuous).min(-1)
        return reward + discount * (q - jnp.exp(state.log_temperature) * log_prob)

    def update(
        self, model: SoftActorCritic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[SoftActorCritic, State, Metrics]:
        target_key, actor_key = jax.random.split(key)
        batch = self.burnt_in(model, batch)
        target = self.targets(model, state, batch, target_key)
        batch = self.without_tail(batch)
        _, critic_memory = split_memory(batch.memory[0], model.actor)
        temperature = jnp.exp(state.log_temperature)

        critic_loss = partial(q_loss, self, batch, critic_memory, target)
        step = self.descent.step
        critic, critic_optimizer, fit = step(
            critic_loss, model.critic, state.critic_optimizer, clock, "critic"
        )
        actor_loss = replace(model, critic=critic).actor_loss(batch, temperature, actor_key)
        actor, actor_optimizer, acting = step(
            actor_loss, model.actor, state.actor_optimizer, clock, "actor"
        )

        goal = self.target_entropy
        excess = acting["entropy"] - (-model.spec.actions.dimensions if goal is None else goal)
        log_temperature, tuner = state.log_temperature, state.temperature_optimizer
        if self.learn_temperature:
            log_temperature, tuner, _ = self.tuner.step(
                lambda log: (log * excess, {}), log_temperature, tuner, clock
            )

        target_critic = blend(state.target, critic, self.tau)
        state = State(target_critic, log_temperature, actor_optimizer, critic_optimizer, tuner)
        metrics = {**fit, **acting, "temperature": temperature}
        return replace(model, actor=actor, critic=critic), state, metrics
