"""Giving a runner that has just started a log, or an offline run to go on from."""

from typing import Any

import jax
import jax.numpy as jnp

from canter.core.errors import SettingError
from canter.core.trees import filled, named, rows_of
from canter.core.types import Trajectory
from canter.replay.dataset import Dataset
from canter.runners.engine import Engine, State
from canter.runners.runner import Arrays, Runner, require_fit


def absorb(runner: Runner, data: Dataset, programs: dict[Any, Any] | None = None) -> None:
    """Put a log into a runner's replay, if it has one, and into its add-ons' statistics."""
    engine, ring, lanes = runner.engine, runner.engine.ring, runner.engine.lanes
    rows = max(data.chunk_rows // lanes, 1)
    rows = min(rows, max(ring.rows // (2 + engine.spec.stack), 1)) if ring else rows
    columns = runner.state.policy.model.memory_size

    def take_in(state: State, steps: Trajectory) -> State:
        rollout = jax.tree.map(lambda x: jnp.stack(jnp.split(x, lanes), axis=1), steps)
        first = rollout.first
        if ring:  # it takes each successor for the next observation
            for name, now in rollout.obs.items():
                differs = now != jnp.roll(rollout.next_obs[name], 1, axis=0)
                first |= differs.reshape(*first.shape, -1).any(-1)
            first = first.at[0].set(True)
        memory = jnp.zeros((*first.shape, columns))
        return engine.absorb(state, rollout._replace(first=first, memory=memory))

    kind, taken = ("absorb", engine.spec, repr(engine.agent)), 0
    jitted = jax.jit(take_in, donate_argnums=0)
    jitted = jitted if programs is None else programs.setdefault(kind, jitted)
    with jax.default_device(runner.device):
        for steps in data.chunks(rows * lanes):
            if count := len(steps.first) // lanes * lanes:
                steps = rows_of(steps._replace(extras={}), slice(count))
                runner.state, taken = jitted(runner.state, steps), taken + count
    if ring and taken < (least := lanes * engine.schedule.window):
        raise SettingError(f"The replay needs {least} logged steps or more. Give a longer log.")


def go_online(runner: Runner, arrays: Arrays, steps: int) -> None:
    """Give a runner that has just started an offline run's policy and learner."""
    kept = {"policy": runner.state.policy, "learner": runner.state.learner}
    saved = {name: x for name, x in arrays.items() if not name.startswith("state.carries.")}
    require_fit(named({"state": kept}), saved)
    kept = jax.device_put(filled({"state": kept}, saved)["state"], runner.device)
    runner.state = runner.state._replace(**kept)
    runner.iteration = -(-steps // runner.engine.steps_per_iteration)


def require_replay(engine: Engine) -> None:
    """Refuse a method that cannot learn from another policy's steps."""
    plan, name = engine.schedule, type(engine.agent).__name__
    if plan.buffer_size is None or plan.fresh:
        raise SettingError(
            f"{name} learns from its own fresh steps, and not from a log. Use bc, iql or cql."
        )
