"""Model-based policy optimisation (Janner et al. 2019)."""

import math
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.agents import sac
from canter.agents.action_values import SoftActorCritic
from canter.core.curves import Clock, Curve
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.parsing import Range
from canter.core.settings import FIXED, Count, Natural, Positive, Scheduled
from canter.core.spec import Spec
from canter.core.trees import rows_of
from canter.core.types import Metrics, Trajectory
from canter.nets.ensemble import Ensemble
from canter.ops.gradient import Optimizer


class State(NamedTuple):
    soft: sac.State
    dynamics: Ensemble  # from an observation and an action, to its change, the reward and the end
    updates: Array


class MBPO(sac.SAC):
    """SAC that learns mostly from short rollouts of a learned model. For very costly steps.

    There is no replay of imagined steps, and no pause to refit: each update moves the model one
    step on a real batch, and imagines a new batch from its observations.
    """

    search_space: ClassVar[dict[str, Any]] = sac.SAC.search_space | {
        "model_learning_rate": "log(3e-4, 1e-2)",
        "real_share": "uniform(0, 0.5)",
    }

    horizon: Count = 1  # steps of a rollout that SAC learns from
    real_share: Annotated[float | Curve, Range(0, 1)] = 0.05  # of each of SAC's batches
    members: Annotated[Count, FIXED] = 5
    model_hidden: Annotated[tuple[Count, ...], FIXED] = (200, 200, 200)
    model_learning_rate: Scheduled = 1e-3
    model_warmup: Natural = 1000  # updates in which SAC sees real steps alone
    updates_per_step: Positive = 10.0

    def check(self, spec: Spec) -> None:
        super().check(spec)
        for field in (field for field in spec.obs.fields if field.kind != "number"):
            raise SettingError(
                f"MBPO predicts observations that are numbers, but {field.name!r} is of the kind "
                f"{field.kind!r}. Make it a Box of floats, or use SAC."
            )
        if self.memory:
            raise SettingError(
                f"MBPO predicts each step from one observation, so it cannot have memory="
                f"{self.memory}. Set frame_stack in its place, or use SAC."
            )
        if self.prioritized:
            raise SettingError(
                "MBPO learns from imagined steps, which have no place in a prioritised replay. "
                "Set prioritized=no, or use SAC."
            )
        if self.batch_size < self.members:
            raise SettingError(
                f"batch_size={self.batch_size} leaves some of the {self.members} members nothing "
                "to learn from. Raise it, or lower members."
            )

    @property
    def fitter(self) -> Optimizer:
        """The model's optimiser."""
        return Optimizer("adam", self.model_learning_rate, 1.0, log_norms=self.log_norms)

    def start(self, model: SoftActorCritic, lanes: int, key: Array) -> State:
        size = sum(math.prod(field.shape) for field in model.spec.obs.fields)
        inputs = size + model.spec.actions.dimensions
        dynamics = Ensemble.of(
            self.members, inputs, self.model_hidden, size + 1, 1, self.fitter, key
        )
        return State(self.init(model), dynamics, jnp.zeros((), jnp.int32))

    def imagine(
        self, model: SoftActorCritic, dynamics: Ensemble, starts: Array, key: Array
    ) -> Trajectory:
        """A window of `n_step` imagined steps for each of the flat observations `starts`.

        Each rollout gives `horizon` windows. One that ends goes on from another real observation,
        so no row is wasted.
        """
        spec, lanes = model.spec, math.ceil(len(starts) / self.horizon)
        length, memory = self.horizon + self.n_step - 1, jnp.zeros((lanes, 0))

        def step(carry: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[Any, Trajectory]:
            (x, first), (real, key) = carry, given
            x, (action_key, model_key) = jnp.where(first[:, None], real, x), jax.random.split(key)
            obs = unflattened(spec, x)
            action = model(obs, memory)[0].sample(action_key)
            numbers, events = dynamics.sample(jnp.hstack([x, action.continuous]), model_key)
            x, reward, ended = x + numbers[:, :-1], numbers[:, -1], events[:, 0]
            flags = ended, jnp.zeros_like(ended), first
            row = Trajectory(obs, action, reward, unflattened(spec, x), *flags, memory, {})
            return (x, ended), row

        real = starts[np.arange(length * lanes).reshape(length, lanes) % len(starts)]
        given = real, jax.random.split(key, length)
        _, steps = jax.lax.scan(step, (real[0], jnp.ones(lanes, bool)), given)
        lane, time = np.divmod(np.arange(len(starts)), self.horizon)
        return rows_of(steps, (time + np.arange(self.n_step)[:, None], lane))

    def update(
        self, model: SoftActorCritic, state: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[SoftActorCritic, Any, Metrics]:
        real, (model_key, soft_key) = rows_of(batch, 0), jax.random.split(key)
        before, after = flattened(model.spec, real.obs), flattened(model.spec, real.next_obs)
        dynamics, fit = state.dynamics.fitted(
            jnp.hstack([before, real.action.continuous]),
            jnp.hstack([after - before, real.reward[:, None]]),
            real.terminated[:, None],
            self.fitter,
            clock,
        )

        imagined = self.imagine(model, dynamics, before, model_key)
        share = jnp.where(state.updates < self.model_warmup, 1.0, clock.read(self.real_share))
        is_real = jnp.arange(len(before)) < share * len(before)
        mixed = jax.tree.map(
            lambda x, y: jnp.where(is_real.reshape(-1, *[1] * (x.ndim - 2)), x, y),
            batch._replace(extras={}),
            imagined,
        )
        model, soft, metrics = super().update(model, state.soft, mixed, soft_key, clock)
        metrics |= fit | {"imagined_ends": imagined.terminated.mean()}
        return model, State(soft, dynamics, state.updates + 1), metrics


def flattened(spec: Spec, obs: Observation) -> Array:
    """A batch's fields side by side."""
    return jnp.hstack([obs[f.name].reshape(-1, math.prod(f.shape)) for f in spec.obs.fields])


def unflattened(spec: Spec, x: Array) -> Observation:
    fields = spec.obs.fields
    parts = jnp.split(x, np.cumsum([math.prod(field.shape) for field in fields[:-1]], dtype=int), 1)
    return {f.name: part.reshape(len(x), *f.shape) for f, part in zip(fields, parts, strict=True)}
