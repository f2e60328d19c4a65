"""Advantage actor-critic, and its asynchronous form A3C (Mnih et al. 2016)."""

from functools import partial
from typing import Annotated

from jax import Array

from canter.agents.actor_critic import ActorCritic
from canter.agents.policy_gradient import USUAL_LAG, CriticAgent, State, actor_critic_loss
from canter.core.curves import Clock
from canter.core.settings import FIXED, Count, Scheduled, Share, Weight
from canter.core.types import Metrics, Schedule, Trajectory


class A2C(CriticAgent):
    """On-policy, for any action space, with one gradient step on each short rollout."""

    rollout: Annotated[Count, FIXED] = 16
    gae_lambda: Share = 1.0
    value_weight: Weight = 0.5
    normalize_advantage: bool = False  # otherwise they are in the critic's units
    learning_rate: Scheduled = 1e-3
    asynchronous: Annotated[bool, FIXED] = False  # whether actors send gradients, each when ready

    def schedule(self, lanes: int) -> Schedule:
        lag = USUAL_LAG * self.asynchronous
        return Schedule(self.rollout, lag=lag, sends_gradients=self.asynchronous)

    def update(
        self, model: ActorCritic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[ActorCritic, State, Metrics]:
        how = self.gae_lambda, self.normalize_advantage
        data, targets, unit = self.estimates(model, state.targets, batch, *how)
        model, optimizer, metrics = self.descent.step(
            partial(actor_critic_loss, self, clock, data),
            model.with_values_times(1 / unit),
            state.optimizer,
            clock,
        )
        return model.with_values_times(unit), State(optimizer, targets), metrics


class A3C(A2C):
    """A2C whose actors send gradients to a parameter server, and do not wait for one another."""

    asynchronous: Annotated[bool, FIXED] = True
