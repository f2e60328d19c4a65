"""Giving a runner that has just started a log, or an offline run to go on from."""

import jax
import numpy as np

from canter.core.errors import SettingError
from canter.core.trees import filled, named, rows_of
from canter.core.types import Trajectory
from canter.replay.dataset import Dataset
from canter.runners.engine import Engine
from canter.runners.runner import Arrays, Runner, require_fit


def absorb(runner: Runner, data: Dataset) -> None:
    """Put a log into a runner's replay, if it has one, and into its add-ons' statistics."""
    engine, ring, lanes = runner.engine, runner.engine.ring, runner.engine.lanes
    rows = max(data.chunk_rows // lanes, 1)
    rows = min(rows, max(ring.rows // (2 + engine.spec.stack), 1)) if ring else rows
    columns, taken = runner.state.policy.model.memory_size, 0

    def as_rollout(steps: Trajectory) -> Trajectory:
        rollout = jax.tree.map(lambda x: np.stack(np.split(x, lanes), axis=1), steps)
        first = rollout.first
        if ring:  # it takes each successor for the next observation
            for name, now in rollout.obs.items():
                differs = now[1:] != rollout.next_obs[name][:-1]
                first[1:] |= differs.any(tuple(range(2, differs.ndim)))
            first[0] = True
        return rollout._replace(memory=np.zeros((*first.shape, columns), np.float32))

    for steps in data.chunks(rows * lanes):
        if count := len(steps.first) // lanes * lanes:
            runner.absorb(as_rollout(rows_of(steps._replace(extras={}), slice(count))))
            taken += count
    if ring and taken < (least := lanes * engine.schedule.window):
        raise SettingError(f"The replay needs {least} logged steps or more. Give a longer log.")


def go_online(runner: Runner, arrays: Arrays, steps: int) -> None:
    """Give a runner that has just started an offline run's policy and learner."""
    state = runner.state
    kept = {"policy": state.policy, "learner": state.learner}
    saved = {name: x for name, x in arrays.items() if not name.startswith("state.carries.")}
    require_fit(named({"state": kept}), saved)
    kept = jax.device_put(filled({"state": kept}, saved)["state"], runner.device)
    runner.state = state._replace(**kept)
    runner.iteration = -(-steps // runner.stride)


def require_replay(engine: Engine) -> None:
    """Refuse a method that cannot learn from another policy's steps."""
    plan, name = engine.schedule, type(engine.agent).__name__
    if plan.buffer_size is None or plan.fresh:
        raise SettingError(
            f"{name} learns from its own fresh steps, and not from a log. Use bc, iql or cql."
        )
    for key, _ in engine.notes:
        raise SettingError(f"An add-on needs {key!r} from info, which a log lacks. Leave it out.")
