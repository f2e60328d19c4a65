"""Playing a trained, noisy or random policy, and keeping every step with its probability."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from canter.analysis.evaluation import LONGEST, endless
from canter.core.env import Env, HostEnv
from canter.core.errors import EnvError, SettingError
from canter.core.policy import Policy, PurePolicy
from canter.core.seeds import derive_seed
from canter.core.settings import Count, Natural, Settings, Share, Weight
from canter.core.spec import Spec
from canter.core.trees import filled, joined, named, rows_of
from canter.core.types import Trajectory
from canter.envs.checks import NO_LEGAL_ACTION
from canter.envs.options import EnvOptions
from canter.envs.protocols import origin_of, protocol_of
from canter.envs.sources import opened
from canter.logs import rollouts
from canter.logs.behaviour import Behaviour
from canter.logs.writing import Table, Writer, as_table
from canter.replay.dataset import EPISODE, TIME
from canter.replay.store import Store
from canter.runners.runner import size_in_bytes

ROLLOUT_BYTES, LONGEST_ROLLOUT = 2**24, 512
HOST_LANES, FUSED_LANES = 8, 128
STEPS_FOR_A_LANE = 10_000  # since each lane leaves an episode unfinished


class Recording(Settings):
    episodes: Count | None = None  # by default 100
    steps: Count | None = None  # in place of whole episodes
    seed: Natural = 0
    deterministic: bool | None = None
    epsilon: Share = 0.0  # the share of uniformly random actions
    noise_std: Weight = 0.0  # added to greedy numbers, whose range is -1 to 1

    @property
    def amount(self) -> int:
        return self.steps or self.episodes or 100

    def lanes(self, most: int) -> int:
        return min(most, -(-self.steps // STEPS_FOR_A_LANE) if self.steps else self.amount)


@dataclass
class Recorded:
    """A log that has been written. It can stand wherever its path can."""

    path: Path
    has_probabilities: bool
    steps: int = 0
    episodes: int = 0
    total_reward: float = 0.0

    @property
    def mean_return(self) -> float:
        return self.total_reward / self.episodes

    def __fspath__(self) -> str:
        return str(self.path)


def record_log(
    policy: Policy | None, env: Any, options: EnvOptions, how: Recording, path: Path, write: Writer
) -> Recorded:
    """Actions are greedy, or sampled where the task's protocol has them so."""
    if how.steps and how.episodes:
        raise SettingError("Give episodes or steps, not both.")
    protocol = protocol_of(env, options.env_kwargs)
    usual = not protocol.sampled or bool(how.noise_std)
    greedy = usual if how.deterministic is None else how.deterministic
    with opened(env, options, how.lanes(HOST_LANES), derive_seed(how.seed, "recording")) as ready:
        spaces = ready.observation_space, ready.action_space
        stack = options.frame_stack or 1 if isinstance(ready, Env) else ready.stack
        origin = origin_of(env, options.env_kwargs)
        spec = Spec(*spaces, stack, overlay=protocol.overlay, origin=origin)
        if policy:
            policy.spec.require_fit(*spaces)
        acting = policy.spec if policy else spec
        behaviour = Behaviour(acting, greedy, how.epsilon if policy else 1.0, how.noise_std)
        found = Recorded(path, behaviour.has_probabilities)
        most = HOST_LANES if spec.images else FUSED_LANES
        lanes = (
            ready.num_envs if isinstance(ready, HostEnv) else options.num_envs or how.lanes(most)
        )

        def counted(steps: Trajectory) -> Table:
            found.steps += len(steps.first)
            found.episodes += int(steps.first.sum())
            found.total_reward += float(steps.reward.sum(dtype=float))
            return as_table(acting, steps)

        write(
            path,
            spec,
            map(counted, _steps(policy.pure if policy else None, behaviour, ready, lanes, how)),
        )
    return found


def _steps(
    policy: PurePolicy | None, behaviour: Behaviour, env: Env | HostEnv, lanes: int, how: Recording
) -> Iterator[Trajectory]:
    """Steps in the order of their episodes.

    Each lane owes an equal share, since the first episodes to finish would be the short ones.
    """
    owed = np.array([len(part) for part in np.array_split(range(how.amount), lanes)])
    stores, times = [Store() for _ in range(lanes)], np.zeros(lanes, int)
    row_bytes = 2 * size_in_bytes(behaviour.spec.obs.zeros())
    length = int(np.clip(ROLLOUT_BYTES // (lanes * row_bytes), 1, LONGEST_ROLLOUT))
    play: Any = rollouts.fused if isinstance(env, Env) else rollouts.on_host
    for rollout, valid in play(policy, behaviour, env, lanes, length, how.seed):
        for lane in np.flatnonzero(owed):
            steps = rows_of(rollout, (valid[:, lane], lane))
            paid = np.cumsum(steps.terminated | steps.truncated | bool(how.steps))
            steps = rows_of(steps, slice(paid.searchsorted(owed[lane]) + 1))
            if len(paid):
                _require_sound(behaviour.spec, steps)
                stores[lane].append(named(steps))
                owed[lane] -= min(paid[-1], owed[lane])
                times[lane] = 0 if paid[-1] else times[lane] + len(paid)
        if times.max() > LONGEST:
            raise endless()
        if not owed.any():
            break
    episode, time, size = -1, 0, max(ROLLOUT_BYTES // max(row_bytes, 128), 1)
    waiting: list[Trajectory] = []
    for store in stores:
        for start in range(0, len(store), size):
            steps = filled(rollout, store.read(start, start + size))
            places = np.arange(len(steps.first))
            numbers = episode + np.cumsum(steps.first)
            since = places - np.maximum.accumulate(np.where(steps.first, places, -time))
            episode, time = numbers[-1], since[-1] + 1
            waiting.append(steps._replace(extras=steps.extras | {EPISODE: numbers, TIME: since}))
            if sum(len(part.first) for part in waiting) >= size:
                yield joined(waiting)
                waiting = []
    yield from [joined(waiting)] if waiting else []


def _require_sound(spec: Spec, steps: Trajectory) -> None:
    if spec.obs.masks and spec.stuck(steps.obs).any():
        raise EnvError(f"In recording, {NO_LEGAL_ACTION}. Fix the environment.")
    numbers = jax.tree.leaves((steps.obs, steps.reward, steps.next_obs))
    if not all(np.isfinite(x).all() for x in numbers if x.dtype.kind == "f"):
        raise EnvError(
            "In recording, a reward or an observation is not finite. Fix the environment."
        )
