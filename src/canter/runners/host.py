"""The host runner: simulators stepped from Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.env import HostEnv
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy
from canter.runners.engine import Engine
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
        self._stepper = Stepper(engine, seed, device, interrupts)
        self.device = self._stepper.device
        self._obs, self._first = envs.reset(env_seed), np.ones(engine.lanes, bool)

    @property
    def iteration(self) -> int:  # type: ignore[override]
        return self._stepper.iteration

    def start(self, weights: Arrays) -> None:
        self._stepper.start(weights)

    def restore(self, members: Sequence[Arrays], iteration: int) -> None:
        self._stepper.restore(members[0], iteration)
        self._envs.restarts = int(members[0]["restarts"])

    def advance(self, iterations: int) -> None:
        stepper, end = self._stepper, self.iteration + iterations
        while stepper.iteration < end:
            if not stepper.learn():
                step = self._envs.step(stepper.choose(self._obs, self._first))
                stepper.record(
                    step.reward, step.next_obs, step.terminated, step.truncated, step.valid
                )
                self._obs, self._first = step.obs, step.first

    def metrics(self) -> list[dict[str, float]]:
        return [self._stepper.metrics() | {"restarts": self._envs.restarts}]

    def recent_return(self) -> float | None:
        return self._stepper.scores.metrics().get("return_mean")

    def arrays(self, member: int) -> dict[str, Any]:
        return self._stepper.arrays() | {"restarts": np.array(self._envs.restarts)}

    def policy(self, member: int) -> Policy:
        return self._stepper.policy()
