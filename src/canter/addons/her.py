"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from canter.addons.normalize import NormalizeObs
from canter.core.agent import Addon, Agent, History
from canter.core.errors import SettingError
from canter.core.settings import FIXED, Positive, Share
from canter.core.spec import Spec
from canter.core.types import Schedule, Trajectory
from canter.ops.statistics import Moments

ACHIEVED, DESIRED = GOALS = "achieved_goal", "desired_goal"


class HER(NormalizeObs):
    """Replays steps as if the goal had been one that their episode went on to reach.

    It also normalises states, and both goals by one set of statistics.
    """

    needs_goals: ClassVar[bool] = True
    least_variance: ClassVar[float] = 1e-4

    share: Share = 0.8  # of each batch that gets a new goal
    normalize: Annotated[bool, FIXED] = True
    clip: Positive = 5.0

    def check(self, spec: Spec, schedule: Schedule, addons: tuple[Addon, ...]) -> None:
        goals = [(f.kind, f.shape, f.sizes) for f in spec.obs.fields if f.name in GOALS]
        if len(goals) < 2 or goals[0] != goals[1]:
            raise SettingError(
                f"HER needs a Dict observation with {ACHIEVED} and {DESIRED} of one shape, but "
                f"the space is {spec.obs.space}. Use a goal environment, or leave it out."
            )
        if schedule.buffer_size is None or schedule.fresh:
            raise SettingError(
                "HER needs a method that learns values from a replay. Use DQN, TD3 or SAC."
            )
        if spec.stack > 1:
            raise SettingError("HER cannot relabel stacked goals. Leave out frame_stack.")
        if self.normalize and any(type(addon) is NormalizeObs for addon in addons):
            raise SettingError(
                "HER normalises already. Leave out normalize_obs, or set her.normalize=no."
            )

    def init(self, spec: Spec, lanes: int) -> tuple[dict[str, Moments], Any]:
        return super().init(spec, lanes) if self.normalize else ({}, ())

    def update(
        self, stats: dict[str, Moments], carry: Any, rollout: Trajectory, agent: Agent
    ) -> tuple[dict[str, Moments], Any]:
        goals = dict.fromkeys(GOALS, jnp.stack([rollout.obs[name] for name in GOALS]))
        return super().update(stats, carry, rollout._replace(obs=rollout.obs | goals), agent)

    def resample(self, batch: Trajectory, history: History, key: Array) -> Trajectory:
        later_key, choice_key = jax.random.split(key)
        old, reached = batch.obs[DESIRED], batch.next_obs[ACHIEVED]
        new = jnp.broadcast_to(history.later(later_key).next_obs[ACHIEVED], old.shape)
        pairs = jnp.stack([reached, reached]), jnp.stack([new, old])
        verdicts = history.judge(*(x.reshape(-1, *old.shape[2:]) for x in pairs))
        (reward, _), (ends, ended) = (x.reshape(2, *old.shape[:2]) for x in verdicts)
        relabelled = batch._replace(
            obs=batch.obs | {DESIRED: new},
            next_obs=batch.next_obs | {DESIRED: new},
            reward=reward,
            terminated=ends | (batch.terminated & ~ended),  # an end that no goal caused stands
            # The actions that follow pursued another goal, so an n-step sum must stop here.
            truncated=jnp.ones_like(batch.truncated),
        )
        chosen = jax.random.uniform(choice_key, old.shape[1:2]) < self.share

        def mix(new: Array, old: Array) -> Array:
            return jnp.where(chosen.reshape(-1, *[1] * (old.ndim - 2)), new, old)

        return jax.tree.map(mix, relabelled, batch)
