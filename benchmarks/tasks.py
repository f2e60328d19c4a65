"""Work that both sides of a pair do alike. It imports neither canter nor a peer."""

import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np


class Slow(gymnasium.Wrapper):
    """CartPole, with steps that take from `least` to `most` milliseconds. If `fixed`, each
    simulator draws its time once.
    """

    def __init__(self, least: float, most: float, fixed: bool = False):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.range, self.fixed = (least / 1000, most / 1000), fixed

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
            self.seconds = self.random.uniform(*self.range)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        time.sleep(self.seconds if self.fixed else self.random.uniform(*self.range))
        return super().step(action)


class BitFlip(gymnasium.Env):
    """The rules of canter's BitFlip-v0, in NumPy."""

    BITS, NAMES = 20, ("observation", "achieved_goal", "desired_goal")
    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(NAMES, gymnasium.spaces.MultiBinary(BITS))
    )
    action_space = gymnasium.spaces.Discrete(BITS)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1).astype(np.float32) - 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.time = (
            self.np_random.integers(2, size=(2, self.BITS), dtype=np.int8),
            0,
        )
        return self.observe(), {}

    def step(self, action):
        self.bits, self.time = self.bits ^ (np.arange(self.BITS) == action), self.time + 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return self.observe(), reward, reward == 0, self.time == self.BITS, {}

    def observe(self):
        return dict(zip(self.NAMES, (self.bits, self.bits, self.goal), strict=True))


def transitions(count: int = 1_000_000) -> dict[str, np.ndarray]:
    """Steps of HalfCheetah's size."""
    random = np.random.default_rng(0)
    shapes = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "terminated": ()}
    return {name: random.random((count, *shape), np.float32) for name, shape in shapes.items()}


def sample_and_update(
    sample: Callable[[], Any], update: Callable[[Any, Any], None]
) -> dict[str, float]:
    errors = iter(np.random.default_rng(1).exponential(size=(12_000, 256)).astype(np.float32))
    times = timeit.repeat(lambda: update(sample(), next(errors)), number=1000, repeat=12)
    return {"seconds": statistics.median(times[1:]) / 1000}


def logged_steps(discrete: bool) -> dict[str, np.ndarray]:
    """Of HalfCheetah's sizes: 17 numbers, and 6 actions or dimensions."""
    random, rows = np.random.default_rng(0), 200_000
    numbers = random.uniform(-1, 1, (rows, 6)).astype(np.float32)
    return {
        "observations": random.standard_normal((rows, 17), np.float32),
        "actions": random.integers(6, size=rows) if discrete else numbers,
        "rewards": random.standard_normal(rows, np.float32),
        "terminals": np.arange(rows) % 1000 == 999,
    }
