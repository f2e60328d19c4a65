"""How a recorded policy acts, and with what probability."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from canter.core.actions import Action, Actions
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.policy import PurePolicy
from canter.core.spec import Spec
from canter.envs.batched import select
from canter.ops.likelihood import around, log_likelihood, uniform_choices, uniform_log_likelihood


@dataclass(frozen=True)
class Behaviour:
    """A policy, which is greedy, noisy or sampled, mixed with uniform actions."""

    spec: Spec
    greedy: bool
    epsilon: float
    noise_std: float

    def __post_init__(self) -> None:
        actions = self.spec.actions
        if self.noise_std and not (self.greedy and actions.dimensions and self.epsilon < 1):
            raise SettingError(
                "noise_std is added to a policy's greedy continuous actions. For other noise, "
                "use epsilon or --sample."
            )
        if self.epsilon and not actions.bounded.all():
            raise SettingError(
                f"Uniform actions need bounds, and {actions.space} lacks some. Bound it."
            )

    @property
    def has_probabilities(self) -> bool:
        """Numbers that are certain have no density."""
        certain = self.greedy and not self.noise_std and self.epsilon < 1
        return not (certain and self.spec.actions.dimensions)

    def __call__(
        self, policy: PurePolicy | None, obs: Observation, memory: Array, key: Array
    ) -> tuple[Action, dict[str, Array], Array]:
        """The action, the extras that hold its probability, and the next memory."""
        actions, mask, keys = self.spec.actions, self.spec.mask(obs), jax.random.split(key, 4)
        numbers = jax.random.uniform(keys[0], (len(memory), actions.dimensions), minval=-1)
        action = Action(uniform_choices(actions, mask, len(memory)).sample(keys[1])[0], numbers)
        likelihoods = []
        if policy is not None:
            own, memory = policy.distribution(obs, memory)
            own = around(actions, own.mode(), self.noise_std) if self.greedy else own
            explore = jax.random.uniform(keys[2], memory.shape[:1]) < self.epsilon
            action = select(explore, action, own.sample(keys[3]))
        played = _played(actions, action)
        if policy is not None and self.epsilon < 1:
            likelihoods.append(jnp.log(1 - self.epsilon) + log_likelihood(own, played))
        if self.epsilon:
            uniform = uniform_log_likelihood(actions, mask, played)
            likelihoods.append(jnp.log(self.epsilon) + uniform)
        log_prob = jax.nn.logsumexp(jnp.stack(likelihoods), axis=0)
        return action, {"log_prob": log_prob} if self.has_probabilities else {}, memory


def _played(actions: Actions, action: Action) -> Action:
    """An action as the environment gets it, in which whole numbers have been rounded."""
    if not actions.whole.any():
        return action
    zero = actions.scaled(0.0)
    rounded = jnp.round((action.continuous - zero) * actions.scale) / actions.scale + zero
    inside = jnp.clip(rounded, actions.scaled(actions.low), actions.scaled(actions.high))
    return action._replace(continuous=jnp.where(actions.whole, inside, action.continuous))
