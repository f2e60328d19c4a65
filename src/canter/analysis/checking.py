"""Trying an environment with random actions, to find its faults before training does."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from canter.core.env import HostEnv
from canter.core.errors import EnvError
from canter.core.spec import Spec


@dataclass
class Findings:
    spec: Spec
    steps: int = 0
    episodes: int = 0
    problems: list[str] = field(default_factory=list)  # these need fixing
    notes: list[str] = field(default_factory=list)


def check_env(envs: HostEnv, steps: int) -> Findings:
    found = Findings(Spec(envs.observation_space, envs.action_space, envs.stack))
    try:
        played = _play(envs, found.spec, steps)
        again = _play(envs, found.spec, min(steps, 20))
    except EnvError as error:
        found.problems.append(str(error))
        return found
    found.steps = steps
    found.episodes = int(sum((step.terminated | step.truncated).sum() for step in played))
    seen = jax.tree.map(lambda *rows: np.array(rows), *(step.next_obs for step in played))
    if envs.restarts:
        found.problems.append(f"The simulator failed {envs.restarts} times. See the lines above.")
    if outside := found.spec.obs.out_of_bounds(seen):
        found.problems.append(f"The environment leaves its bounds: {outside}. Widen the Box.")
    if not all(map(np.array_equal, jax.tree.leaves(again), jax.tree.leaves(played), strict=False)):
        found.notes.append(
            "The same seed and actions gave other results, so runs will not repeat. Call "
            "super().reset(seed=seed), and draw from self.np_random."
        )
    if not found.episodes:
        found.notes.append(f"No episode ended in {steps} steps. If none ever does, set time_limit.")
    numbers = [seen[f.name] for f in found.spec.obs.fields if f.kind == "number"]
    if any(np.abs(values).max(initial=0) > 100 for values in numbers):
        found.notes.append("Observations go beyond 100. Train with the add-on normalize_obs.")
    if max(np.abs(step.reward).max() for step in played) > 100:
        found.notes.append("Rewards go beyond 100. Train with the add-on normalize_reward.")
    return found


def _play(envs: HostEnv, spec: Spec, steps: int) -> list[Any]:
    obs, random, played = envs.reset(0), np.random.default_rng(0), []
    for _ in range(steps):
        step = envs.step(spec.random_actions(obs, random))
        obs = step.obs
        played.append(step._replace(obs={}, valid=None))
    return played
