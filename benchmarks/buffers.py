"""The public Replay against cpprb, and what a million Atari steps take. See docs/benchmarks.md.

cpprb 11 does not build on Python 3.13, so pass --peers a Python 3.11 that has it and Gymnasium.
"""

import resource
from pathlib import Path

from speed import job, main, summarise, theirs
from tasks import sample_and_update, transitions

MILLION = 1_000_000


def own_priorities() -> dict[str, float]:
    import canter

    replay = canter.Replay(MILLION, prioritized=True)
    replay.add(**transitions())
    return sample_and_update(lambda: replay.sample(256).ids, replay.update_priorities)


def peak() -> dict[str, float]:
    return {"gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def frames_in_a_run() -> dict[str, float]:
    """Rainbow fills its replay from a game of Atari's frames, with episodes of 1,000 steps."""
    import jax
    import jax.numpy as jnp
    from gymnasium.spaces import Box, Discrete

    import canter

    class Static(canter.Env):
        observation_space, action_space = Box(0, 255, (84, 84), jnp.uint8), Discrete(4)

        def reset(self, key):
            return (), jnp.full((84, 84), jax.random.bits(key, (), jnp.uint8))

        def step(self, state, action, key):
            return (), canter.Step(self.reset(key)[1], 1.0)

    agent = canter.Rainbow(encoder="flat", hidden=(), atoms=2, warmup=MILLION - 1000)
    canter.train(agent, Static(), steps=MILLION, num_envs=8, frame_stack=4, time_limit=1000)
    return peak()


def frames_in_your_loop() -> dict[str, float]:
    import numpy as np

    import canter

    replay, obs = canter.Replay(MILLION, prioritized=True), np.zeros((8, 4, 84, 84), np.uint8)
    for step in range(MILLION // 8):
        next_obs = np.roll(obs, -1, axis=1)
        next_obs[:, -1, 0, :8] = np.arange(8 * step, 8 * step + 8).view(np.uint8).reshape(8, 8)
        replay.add(obs=obs, action=[0] * 8, reward=[0.0] * 8, next_obs=next_obs, ended=[False] * 8)
        obs = next_obs
    replay.sample(32)
    return peak()


def priorities(python: Path, pairs: int) -> None:
    found = []
    for _ in range(pairs):
        found.append(
            (job("own_priorities")["seconds"], theirs(python, "cpprb_priorities")["seconds"])
        )
        print(
            f"  canter {found[-1][0] * 1e6:.0f} µs, cpprb {found[-1][1] * 1e6:.0f} µs", flush=True
        )
    summarise([peer / mine for mine, peer in found])


def memory(_: Path, __: int) -> None:
    for name in ("frames_in_a_run", "frames_in_your_loop"):
        print(f"  {name}: the process peaks at {job(name)['gigabytes']:.2f} GB", flush=True)


if __name__ == "__main__":
    main({"priorities": priorities, "memory": memory}, __doc__)
