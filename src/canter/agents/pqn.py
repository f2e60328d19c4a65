"""The parallelised Q-network (Gallici et al. 2025)."""

import math
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
from jax import Array

from canter.agents.action_values import QModel
from canter.agents.needs import require_discrete
from canter.agents.neural import NeuralAgent
from canter.agents.policy_gradient import State, values_after
from canter.core.actions import Action
from canter.core.curves import Clock, Curve, Linear
from canter.core.observations import Observation
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Positive, Scheduled, Share
from canter.core.spec import Spec
from canter.core.types import Metrics, Schedule, Trajectory
from canter.ops.distributions import choose, joint_index
from canter.ops.minibatches import descend_in_minibatches, into_sequences, minibatch_indices
from canter.ops.returns import gae
from canter.ops.statistics import Moments


class PQN(NeuralAgent):
    """Q(lambda) with no replay and no target network, for discrete actions. Fast when fused.

    Layer norm is what keeps it stable. Values are learned in units of their running size.
    """

    usual_envs: ClassVar[int] = 32
    search_space: ClassVar[dict[str, Any]] = NeuralAgent.search_space | {
        "q_lambda": "near_one(0.3, 0.98)",
        "epsilon": "uniform(0.1, 1)",
    }

    rollout: Annotated[Count | None, FIXED] = None  # by default, 1024 steps over all environments
    epochs: Count = 4
    minibatches: Count = 8
    q_lambda: Share = 0.9
    epsilon: Annotated[float | Curve, Range(0, 1)] = Linear(1.0, 0.05, until=50_000)
    layer_norm: Annotated[bool, FIXED] = True
    learning_rate: Scheduled = 1e-3
    max_grad_norm: Positive | None = 10.0

    def check(self, spec: Spec) -> None:
        super().check(spec)
        require_discrete(self, spec)

    def schedule(self, lanes: int) -> Schedule:
        return Schedule(self.rollout or 16 * max(64 // lanes, 1))

    def model(self, spec: Spec, key: Array) -> QModel:
        return QModel(self.build(spec, math.prod(spec.actions.sizes), key, gain=0.01), spec)

    def init(self, model: QModel) -> State:
        return State(self.descent.init(model), Moments.empty())

    def act(
        self, model: QModel, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        policy, memory = model(obs, memory, clock.read(self.epsilon))
        return policy.sample(key), memory, {"value": policy.best_value()}

    def update(
        self, model: QModel, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[QModel, State, Metrics]:
        value = batch.extras["value"]  # with the best action's value, this is Peng's Q(lambda)
        target = value + gae(
            batch, value, values_after(model, batch, value), self.gamma, self.q_lambda
        )
        targets = state.targets.add(target)
        unit = targets.magnitude()
        data = into_sequences((batch, target / unit), self.span)

        def loss(model: QModel, minibatch: tuple[Trajectory, Array]) -> tuple[Array, Metrics]:
            steps, target = minibatch
            features, _ = model.q.unroll(steps.obs, steps.memory[0], steps.first)
            q = choose(model.values(features), joint_index(model.spec.actions, steps.action))
            q_loss = 0.5 * jnp.mean((q - target) ** 2)
            return q_loss, {"q_loss": q_loss, "q": q.mean() * unit}

        start = model.with_values_times(1 / unit), state.optimizer
        indices = minibatch_indices(key, data[1].shape[1], self.epochs, self.minibatches)
        model, optimizer, metrics = descend_in_minibatches(
            self.descent, loss, start, data, indices, clock
        )
        return model.with_values_times(unit), State(optimizer, targets), metrics
