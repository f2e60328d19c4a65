"""The host runner: simulators stepped from Python."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from jax.errors import JaxRuntimeError

from canter.core.env import HostEnv
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy
from canter.core.seeds import derive_seed
from canter.envs.groups import part_of
from canter.runners.engine import Engine, State
from canter.runners.runner import Arrays, Runner
from canter.runners.stepper import Stepper


class HostRunner(Runner):
    name = "host"

    def __init__(
        self,
        engine: Engine,
        envs: HostEnv,
        seed: int,
        env_seed: int,
        device: str,
        interrupts: Interrupts,
    ) -> None:
        self.engine, self._envs = engine, envs
        self._stepper = Stepper(engine, seed, device, interrupts, envs.groups)
        self.device = self._stepper.device
        self._env_seed = env_seed
        self._reset(env_seed)
        self._learning = self._collecting = self._simulating = 0.0

    @property
    def iteration(self) -> int:
        return self._stepper.iteration

    @iteration.setter
    def iteration(self, iteration: int) -> None:
        self._stepper.iteration = iteration

    @property
    def state(self) -> State:
        return self._stepper.state

    @state.setter
    def state(self, state: State) -> None:
        self._stepper.state = state

    def start(self, weights: Arrays) -> None:
        self._stepper.start(weights)

    def restore(self, members: Sequence[Arrays], iteration: int) -> None:
        self._stepper.restore(members[0], iteration)
        self._envs.restarts = int(members[0]["restarts"])

    def advance(self, iterations: int) -> None:
        stepper, end = self._stepper, self.iteration + iterations
        while stepper.iteration < end:
            began = perf_counter()
            if self._learn():
                self._learning += perf_counter() - began
                if stepper.wants_restart and not all(first.all() for _, first in self._waiting):
                    self._reset(derive_seed(self._env_seed, "restart", stepper.iteration))
            else:
                self._collect(stepper.backlog.lacking)
                self._collecting += perf_counter() - began

    def times(self) -> dict[str, float]:
        acting = max(self._collecting - self._simulating, 0)
        return {"simulating": self._simulating, "acting": acting, "learning": self._learning}

    def _learn(self) -> bool:
        try:
            return self._stepper.learn()
        except JaxRuntimeError:  # the state was handed to the program that failed
            self.intact = False
            raise

    def _reset(self, seed: int) -> None:
        envs = self._envs
        start, size = (envs.reset(seed), np.ones(envs.num_envs, bool)), envs.num_envs // envs.groups
        self._waiting = [part_of(start, group, size) for group in range(envs.groups)]

    def _collect(self, steps: int) -> None:
        """While the policy acts for one group, the others are stepping. All rest at the end."""
        stepper, envs, waiting = self._stepper, self._envs, self._waiting
        for time in range(steps + 1):
            for group, (obs, first) in enumerate(waiting):
                if time:
                    began = perf_counter()
                    step = envs.receive(group)
                    self._simulating += perf_counter() - began
                    stepper.record(step)
                    waiting[group] = obs, first = step.obs, step.first
                if time < steps:
                    envs.send(stepper.choose(obs, first, group), group)

    def metrics(self) -> list[dict[str, float]]:
        return [self._stepper.metrics() | {"restarts": self._envs.restarts}]

    def recent_return(self) -> float | None:
        return self._stepper.scores.metrics().get("return_mean")

    def arrays(self, member: int) -> dict[str, Any]:
        return self._stepper.arrays() | {"restarts": np.array(self._envs.restarts)}

    def policy(self, member: int) -> Policy:
        return self._stepper.policy()
