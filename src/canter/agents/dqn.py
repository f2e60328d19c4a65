"""Deep Q-learning (Mnih et al. 2015), with double, duelling and n-step variants."""

import math
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.replaying import ReplayAgent
from canter.core.actions import Action
from canter.core.agent import Model
from canter.core.curves import Clock, Curve, Linear
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Positive, Scheduled
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.network import Network
from canter.ops.distributions import EpsilonGreedy, choose, joint_index
from canter.ops.gradient import blend
from canter.ops.losses import regression
from canter.ops.returns import at_times, n_step

MOST_ACTIONS = 4096
SAMPLING_EPSILON = 0.05  # of a trained policy that is asked to sample


class QModel(Model):
    q: Network
    spec: Spec = eqx.field(static=True)
    dueling: bool = eqx.field(static=True)

    def values(self, features: Array) -> Array:
        """The value of each joint action."""
        outputs = self.q.head(features)
        if not self.dueling:
            return outputs
        value, advantage = outputs[..., :1], outputs[..., 1:]  # Wang et al. 2016, eq. 9
        return value + advantage - advantage.mean(-1, keepdims=True)

    def __call__(
        self, obs: Observation, memory: Array, epsilon: Array | float = SAMPLING_EPSILON
    ) -> tuple[EpsilonGreedy, Array]:
        features, memory = self.q.features(obs, memory)
        mask = self.spec.mask(obs)
        return EpsilonGreedy(self.spec.actions, self.values(features), epsilon, mask), memory

    def value(self, obs: Observation, memory: Array) -> Array:
        policy, _ = self(obs, memory)
        return choose(policy.q, policy.best())


class State(NamedTuple):
    target: QModel
    optimizer: Any
    updates: Array


class DQN(ReplayAgent):
    """Off-policy, for discrete actions. Several choices are learned as one joint action.

    The duelling streams share every hidden layer. The loss is squared unless `huber_delta` is
    set: with raw rewards, Huber's loss mutes the rare, large errors at the ends of episodes.
    """

    search_space: ClassVar[dict[str, Any]] = ReplayAgent.search_space | {
        "epsilon": "uniform(0.1, 1)",
        "max_grad_norm": "log(0.5, 50)",
    }

    double: bool = True
    dueling: Annotated[bool, FIXED] = True
    epsilon: Annotated[float | Curve, Range(0, 1)] = Linear(1.0, 0.05, until=10_000)
    target_every: Count = 100  # updates between copies to the target network
    huber_delta: Positive | None = None
    n_step: Count = 5
    batch_size: Count = 64
    updates_per_step: Positive = 0.25
    rollout: Annotated[Count, FIXED] = 4
    learning_rate: Scheduled = 1e-3
    max_grad_norm: Positive | None = 10.0

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if spec.actions.dimensions:
            raise SettingError(
                f"DQN needs discrete actions, but the action space is {spec.actions.space}. "
                f"Use {'PPO' if spec.actions.sizes else 'SAC or PPO'}."
            )
        actions = math.prod(spec.actions.sizes)
        if actions > MOST_ACTIONS:
            raise SettingError(
                f"DQN learns a value for each joint action, up to {MOST_ACTIONS}, but "
                f"{spec.actions.space} has {actions}. Use PPO."
            )

    def model(self, spec: Spec, key: Array) -> QModel:
        outputs = math.prod(spec.actions.sizes) + self.dueling
        return QModel(self.build(spec, outputs, key), spec, self.dueling)

    def init(self, model: QModel) -> State:
        return State(model, self.descent.init(model), jnp.zeros((), jnp.int32))

    def act(
        self, model: QModel, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        policy, memory = model(obs, memory, self.gauges(clock)["epsilon"])
        return policy.sample(key), memory, {}

    def gauges(self, clock: Clock) -> Metrics:
        epsilon = jnp.where(clock.step < self.warmup, 1.0, clock.read(self.epsilon))
        return {**super().gauges(clock), "epsilon": epsilon}

    def targets(self, model: QModel, target: QModel, batch: Trajectory) -> Array:
        reward, discount, last = n_step(batch, self.gamma, self.n_step)

        def ahead(model: QModel) -> EpsilonGreedy:
            _, memories = model.q.unroll(batch.obs, batch.memory[0], batch.first)
            return model(*at_times((batch.next_obs, memories), last))[0]

        judge = ahead(target)
        chooser = ahead(model) if self.double else judge  # van Hasselt et al. 2016
        return reward + discount * choose(judge.q, chooser.best())

    def update(
        self, model: QModel, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[QModel, State, Metrics]:
        target = self.targets(model, state.target, batch)
        batch = jax.tree.map(lambda leaf: leaf[: self.span], batch)
        taken = joint_index(model.spec.actions, batch.action)

        def loss(model: QModel) -> tuple[Array, Metrics]:
            features, _ = model.q.unroll(batch.obs, batch.memory[0], batch.first)
            q = choose(model.values(features), taken)
            q_loss = regression(q - target, self.huber_delta).mean()
            return q_loss, {"q_loss": q_loss, "q": q.mean()}

        model, optimizer, metrics = self.descent.step(loss, model, state.optimizer, clock)
        updates = state.updates + 1
        copy = updates % self.target_every == 0
        return model, State(blend(state.target, model, 1.0 * copy), optimizer, updates), metrics
