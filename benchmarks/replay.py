"""The cost of adding to a full replay and sampling from it, as it grows."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

import canter
from canter.core.device import Program, choose_device
from canter.replay.ring import Windows
from canter.runners.engine import Engine, key_for, seed_table

SIZES, BATCH, SEEDS = (10**4, 10**5, 10**6, 10**7), 256, seed_table(0)


def timer(capacity: int, learn: bool) -> Callable[[], float]:
    """A function that gives the seconds for one add and one sample, with an update or without."""
    spec = canter.Spec(Box(-1, 1, (3,)), Box(-1, 1, (1,)))
    agent = canter.SAC(buffer_size=capacity, hidden=(64, 64), batch_size=BATCH, warmup=0)
    engine = Engine.of(agent, (), spec, 1, 1)
    state, ring = jax.jit(engine.init)(SEEDS, {}), engine.ring
    blank = engine.blank_rollout(state)

    def rollout(replay: Any, steps: int) -> Any:
        ones = jax.tree.map(lambda x: jnp.ones((steps, *x.shape[1:]), x.dtype), blank)
        return ones._replace(first=(replay.steps_written + jnp.arange(steps)[:, None]) % 200 == 0)

    def once(_: Any, loop: Any) -> Any:
        """What it gives beside the state is carried out, so that no read can be skipped."""
        state = loop[0]
        new, count = rollout(state.replay, 1), state.replay.steps_written
        if learn:
            return engine.learn(state, engine.empty_tally(), new, SEEDS, count)
        replay = ring.add(state.replay, new)
        places = ring.uniform(replay, key_for(SEEDS, "sample", count), BATCH, 1)
        batch = Windows(ring, replay, *places).read(1)
        return state._replace(replay=replay), batch

    def fill(replay: Any) -> Any:
        return jax.lax.fori_loop(
            0, capacity // 999, lambda _, r: ring.add(r, rollout(r, 1000)), replay
        )

    rounds = 100 if learn else 1000

    def work(state: Any) -> Any:
        return jax.lax.fori_loop(1, rounds, once, once(0, (state, None)))

    state = state._replace(replay=jax.jit(fill, donate_argnums=0)(state.replay))
    run = Program(work, choose_device("cpu", bool), state, donate=0).compile().result()

    def seconds() -> float:
        nonlocal state
        start = time.perf_counter()
        state, _ = jax.block_until_ready(run(state))
        return (time.perf_counter() - start) / rounds

    return seconds


if __name__ == "__main__":
    for name, learn in (
        (f"add 1, sample {BATCH}", False),
        ("the same, and update 64-64 SAC", True),
    ):
        timers = [timer(size, learn) for size in SIZES]
        times = zip(*([seconds() for seconds in timers] for _ in range(15)), strict=True)
        for size, found in zip(SIZES, times, strict=True):
            print(f"{name}: {size:>10,} steps {statistics.median(found) * 1e6:6.1f} µs")
