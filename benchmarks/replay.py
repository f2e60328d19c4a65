"""The cost of adding to a full replay and sampling from it, as it grows."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

import canter
from canter.core.device import Program, choose_device
from canter.core.keys import method_key
from canter.runners.engine import Engine, seed_table

SIZES, ROUNDS, BATCH = (10**4, 10**5, 10**6, 10**7), 1000, 256


def timer(capacity: int, sample: bool) -> Callable[[], float]:
    """A function that gives the seconds that one add, or one add and one sample, take."""
    spec = canter.Spec(Box(-1, 1, (3,)), Box(-1, 1, (1,)))
    engine = Engine.of(canter.SAC(buffer_size=capacity, hidden=()), (), spec, 1, 1)
    state, ring = jax.jit(engine.init)(seed_table(0), {}), engine.ring
    blank = engine.blank_rollout(state.policy)

    def add(replay: Any, index: Any, steps: int) -> Any:
        rollout = jax.tree.map(lambda x: jnp.full((steps, *x.shape[1:]), index, x.dtype), blank)
        first = (index * steps + jnp.arange(steps)[:, None]) % 200 == 0
        return ring.add(replay, rollout._replace(first=first))

    def work(replay: Any) -> Any:
        def once(index: Any, loop: Any) -> Any:
            replay = add(loop[0], index, 1)
            key = method_key(seed_table(0)[0], replay.steps_written)
            return replay, ring.sample(replay, key, BATCH if sample else 1, 1)

        # Each batch is carried out of its round, so that no read can be skipped.
        return jax.lax.fori_loop(1, ROUNDS, once, once(0, (replay, None)))

    fill = partial(jax.lax.fori_loop, 0, capacity // 1000 + 1, lambda i, r: add(r, i, 1000))
    replay = jax.jit(lambda replay: fill(replay), donate_argnums=0)(state.replay)
    run = Program(work, choose_device("cpu", bool), replay, donate=0).compile().result()

    def seconds() -> float:
        nonlocal replay
        start = time.perf_counter()
        replay, _ = jax.block_until_ready(run(replay))
        return (time.perf_counter() - start) / ROUNDS

    return seconds


if __name__ == "__main__":
    for name, sample in (("add 1, sample 1", False), (f"add 1, sample {BATCH}", True)):
        timers = [timer(size, sample) for size in SIZES]
        times = zip(*([seconds() for seconds in timers] for _ in range(9)), strict=True)
        for size, found in zip(SIZES, times, strict=True):
            print(f"{name}: {size:>10,} steps {statistics.median(found) * 1e6:6.1f} µs")
