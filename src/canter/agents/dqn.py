"""Deep Q-learning (Mnih et al. 2015), with each of Rainbow's parts (Hessel et al. 2018)."""

import math
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from canter.agents.action_values import QModel, q_targets, row_of
from canter.agents.needs import require_discrete
from canter.agents.replaying import ReplayAgent
from canter.core.actions import Action
from canter.core.curves import Clock, Curve, Linear
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Positive, Scheduled, Share, Weight
from canter.core.spec import Spec
from canter.core.types import RANK, Metrics, Trajectory
from canter.nets.layers import MLP
from canter.nets.noisy import Perturbed, first_deviations
from canter.ops.distributions import joint_index
from canter.ops.gradient import blend
from canter.ops.losses import regression

Epsilon = Annotated[float | Curve, Range(0, 1)] | None
USUAL_EPSILON = Linear(1.0, 0.05, until=10_000)
WIDEST_RETURN = 1000.0


class State(NamedTuple):
    target: QModel
    optimizer: Any
    updates: Array
    perturbed: Perturbed | None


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
    distributional: Annotated[bool, FIXED] = False
    atoms: Annotated[int, Range(2), FIXED] = 51
    value_range: Annotated[tuple[float, float] | None, FIXED] = None  # of evenly spaced atoms

    epsilon: Epsilon = USUAL_EPSILON  # None is 0 if there is noise in the weights, and else this
    epsilon_spread: Weight = 0.0  # the last actor has epsilon to the power of 1 + this
    noisy: Annotated[bool, FIXED] = False
    noisy_std: Annotated[Positive, FIXED] = 0.5
    parameter_noise: Annotated[bool, FIXED] = False
    noise_kl: Scheduled | None = None  # that it aims for; by default, 0.1 falling to 1e-4
    perturb_every: Count = 50  # updates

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
        require_discrete(self, spec)
        if self.value_range and self.value_range[0] >= self.value_range[1]:
            raise SettingError(f"value_range={self.value_range} is empty. Give (lowest, highest).")

    def support(self) -> tuple[float, ...]:
        """With no `value_range`, atoms crowd around zero, so that they suit returns of any size."""
        if self.value_range:
            return tuple(np.linspace(*self.value_range, self.atoms).tolist())
        return tuple((WIDEST_RETURN * np.linspace(-1, 1, self.atoms) ** 3).tolist())

    def model(self, spec: Spec, key: Array) -> QModel:
        atoms = self.support() if self.distributional else ()
        outputs = (math.prod(spec.actions.sizes) + self.dueling) * (len(atoms) or 1)
        q = self.build(spec, outputs, key)
        deviations = first_deviations(q.heads[0], self.noisy_std) if self.noisy else None
        return QModel(q, spec, self.dueling, atoms, deviations)

    def init(self, model: QModel) -> State:
        perturbed = Perturbed.of(model.q.heads[0]) if self.parameter_noise else None
        return State(model, self.descent.init(model), jnp.zeros((), jnp.int32), perturbed)

    def explorer(self, model: QModel, state: State) -> QModel:
        return model.with_head(state.perturbed.head) if state.perturbed else model

    def act(
        self, model: QModel, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        drawn = model.drawn(jax.random.fold_in(key, 0))
        power = 1 + self.epsilon_spread * obs[RANK][:, None]  # Horgan et al. 2018, sec. 4.1
        policy, memory = drawn(obs, memory, self.gauges(clock)["epsilon"] ** power)
        return policy.sample(key), memory, {}

    def gauges(self, clock: Clock) -> Metrics:
        usual = 0.0 if self.noisy or self.parameter_noise else USUAL_EPSILON
        epsilon = clock.read(usual if self.epsilon is None else self.epsilon)
        return {
            **super().gauges(clock),
            "epsilon": jnp.where(clock.step < self.warmup, 1.0, epsilon),
        }

    def update(
        self, model: QModel, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[QModel, State, Metrics]:
        keys, batch = jax.random.split(key, 4), self.burnt_in(model, batch)
        old = state.target.drawn(keys[1])
        target = q_targets(self, model.drawn(keys[0]) if self.double else old, old, batch)
        batch = self.without_tail(batch)
        taken = joint_index(model.spec.actions, batch.action)

        def loss(model: QModel) -> tuple[Array, Metrics]:
            features, _ = model.q.unroll(batch.obs, batch.memory[0], batch.first)
            outputs = row_of(model.drawn(keys[2]).outputs(features), taken)
            q, metrics = model.expected(outputs), {}
            if model.atoms:
                error = each = optax.kl_divergence(jax.nn.log_softmax(outputs), target)
                metrics["at_limits"] = target[..., 0] + target[..., -1]
            else:
                error, each = q - target, regression(q - target, self.huber_delta)
            q_loss, priority = self.weighted(batch, each, error)
            return q_loss, {"q_loss": q_loss, "q": q.mean(), **metrics, **priority}

        model, optimizer, metrics = self.descent.step(loss, model, state.optimizer, clock)
        perturbed, updates = state.perturbed, state.updates + 1
        if perturbed:
            perturbed = self.perturb(model, perturbed, state.updates, batch, keys[3], clock)
            metrics["noise_scale"] = perturbed.scale
        copy = updates % self.target_every == 0
        return (
            model,
            State(blend(state.target, model, 1.0 * copy), optimizer, updates, perturbed),
            metrics,
        )

    def perturb(
        self,
        model: QModel,
        old: Perturbed,
        updates: Array,
        batch: Trajectory,
        key: Array,
        clock: Clock,
    ) -> Perturbed:
        def too_far(head: MLP) -> Array:
            features, _ = model.q.features(batch.obs, batch.memory)
            noisy = model.with_head(head).values(features)
            kl = optax.kl_divergence(
                jax.nn.log_softmax(noisy), jax.nn.softmax(model.values(features))
            )
            goal = Linear(0.1, 1e-4, until=400_000) if self.noise_kl is None else self.noise_kl
            return kl.mean() > clock.read(goal)

        return old.redrawn(updates % self.perturb_every == 0, model.q.heads[0], too_far, key)


class Rainbow(DQN):
    """DQN with distributional values, noisy layers and prioritised replay switched on."""

    search_space: ClassVar[dict[str, Any]] = ReplayAgent.search_space | {"noisy_std": "log(0.1, 1)"}

    distributional: Annotated[bool, FIXED] = True
    noisy: Annotated[bool, FIXED] = True
    prioritized: Annotated[bool, FIXED] = True
    priority_exponent: Annotated[Share, FIXED] = 0.5
    n_step: Count = 3
    epsilon: Epsilon = None


class ApeX(DQN):
    """DQN for many actors: prioritised replay, and a fixed epsilon for each actor."""

    usual_envs: ClassVar[int] = 8

    prioritized: Annotated[bool, FIXED] = True
    n_step: Count = 3
    epsilon: Epsilon = 0.4
    epsilon_spread: Weight = 7.0
    batch_size: Count = 128
    updates_per_step: Positive = 0.125
