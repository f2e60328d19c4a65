"""The built-in environments. Importing this module does not import JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation

from canter.core.env import Env


def _without_velocities(**kwargs: Any) -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1", disable_env_checker=True, **kwargs)
    full = env.observation_space
    assert isinstance(full, Box)
    return TransformObservation(env, lambda obs: obs[::2], Box(full.low[::2], full.high[::2]))


@dataclass(frozen=True)
class Builtin:
    entry: str  # module.Class, in this package
    time_limit: int | None = None
    solved: float | None = None  # the mean return that counts as solving it
    original: Callable[..., gymnasium.Env] | None = None  # if Gymnasium has no such id

    @property
    def maker(self) -> Callable[..., Env]:
        module, name = self.entry.rsplit(".", 1)
        return getattr(import_module(f"canter.envs.{module}"), name)


BUILTINS = {
    "CartPole-v1": Builtin("classic.CartPole", 500, 475),
    "CartPoleNoVelocity-v1": Builtin("classic.CartPoleNoVelocity", 500, 475, _without_velocities),
    "Pendulum-v1": Builtin("classic.Pendulum", 200, -200),
    "Acrobot-v1": Builtin("classic.Acrobot", 500, -100),
    "MountainCar-v0": Builtin("classic.MountainCar", 200, -110),
    "MountainCarContinuous-v0": Builtin("classic.MountainCarContinuous", 999, 90),
    "CoinRun-v0": Builtin("coinrun.games.CoinRun", 1000),
    "CoinRunPlatforms-v0": Builtin("coinrun.games.CoinRunPlatforms", 1000),
    "CoinRunMaze-v0": Builtin("coinrun.games.CoinRunMaze", 500),
    "BitFlip-v0": Builtin("puzzles.BitFlip"),
    "Driving-v0": Builtin("driving.Driving", 200),
    "MaxComponent-v0": Builtin("puzzles.MaxComponent", solved=0.84),
    "Chain-v0": Builtin("sparse.Chain", solved=0.9),
    "Maze-v0": Builtin("labyrinth.Maze", 256, 0.9),
    "SparseMountainCar-v0": Builtin("sparse.SparseMountainCar", 200, 0.9),
    "SparsePendulum-v0": Builtin("sparse.SparsePendulum", 200, 0.9),
    "Corridors-v0": Builtin("sparse.Corridors", 200, 0.9),
    "ProbeEndless-v0": Builtin("probes.Endless", 5),
    "ProbeDelay-v0": Builtin("probes.Delay"),
    "ProbeMatch-v0": Builtin("probes.Match", solved=0.9),
    "ProbeRecall-v0": Builtin("probes.Recall", solved=0.9),
}


def register() -> None:
    """Offer every built-in to Gymnasium as `canter/NAME`, single and vector."""
    for name, builtin in BUILTINS.items():
        gymnasium.register(
            f"canter/{name}",
            entry_point="canter.envs.as_gymnasium:single",
            vector_entry_point="canter.envs.as_gymnasium:vector",
            max_episode_steps=builtin.time_limit,
            reward_threshold=builtin.solved,
            kwargs={"name": name},
        )
