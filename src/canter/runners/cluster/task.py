"""What every process is told of a run."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import jax

from canter.core.device import configure
from canter.core.env import Env, HostEnv
from canter.envs.options import EnvOptions
from canter.envs.sources import opened
from canter.runners.engine import Engine, State, seed_table


@dataclass(frozen=True)
class Task:
    engine: Engine  # of one actor
    actors: int
    env: Any
    making: EnvOptions  # one actor's environments
    seed: int
    registered: Any = None  # an id's entry in Gymnasium, which the user's script may have made

    def register(self) -> None:
        if self.registered:
            gymnasium.registry.setdefault(self.registered.id, self.registered)

    def opened(self, seed: int, making: Any = None) -> AbstractContextManager[Env | HostEnv]:
        self.register()
        return opened(self.env, making or self.making, 1, seed)

    def engine_of(self, actor: int) -> Engine:
        return replace(self.engine, rank=actor / max(self.actors - 1, 1), names={})


def own_device() -> Any:
    """A process sees only the GPUs that Ray gave it."""
    configure()
    return jax.devices()[0]


def shapes_of(engine: Engine) -> State:
    return jax.eval_shape(engine.init, seed_table(0), {})
