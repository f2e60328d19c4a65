"""The host runner: simulators stepped from Python."""

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from jax.errors import JaxRuntimeError

from canter.core.env import HostEnv
from canter.core.infos import Notes
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy
from canter.core.seeds import derive_seed
from canter.envs.groups import part_of
from canter.runners.chooser import Chooser
from canter.runners.engine import Engine, State
from canter.runners.runner import Arrays, Runner
from canter.runners.stepper import Stepper


class Play:
    """Simulators, and what each group of them is `waiting` to act on."""

    def __init__(self, envs: HostEnv, seed: int, notes: Notes) -> None:
        self.envs, self._seed, self.simulating = envs, seed, 0.0
        envs.noting = notes
        self._reset(seed)

    def restart(self, iteration: int) -> None:
        """Cut every episode that is under way."""
        if not all(first.all() for _, first in self.waiting):
            self._reset(derive_seed(self._seed, "restart", iteration))

    def steps(self, chooser: Chooser) -> Iterator[None]:
        """Go on until a rollout is ready, pausing after each step.

        While the policy acts for one group, the others are stepping. All rest at the end.
        """
        envs, waiting = self.envs, self.waiting
        while (steps := chooser.backlog.lacking) > 0:
            for time in range(steps + 1):
                for group, (obs, first) in enumerate(waiting):
                    if time:
                        began = perf_counter()
                        step = envs.receive(group)
                        self.simulating += perf_counter() - began
                        chooser.record(step)
                        waiting[group] = obs, first = step.obs, step.first
                    if time < steps:
                        envs.send(chooser.choose(obs, first, group), group)
                yield

    def _reset(self, seed: int) -> None:
        envs = self.envs
        start, size = (envs.reset(seed), np.ones(envs.num_envs, bool)), envs.num_envs // envs.groups
        self.waiting = [part_of(start, group, size) for group in range(envs.groups)]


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
        self.engine, self._envs, self._interrupts = engine, envs, interrupts
        self._stepper = self._make_stepper(seed, device)
        self.device, self._play = self._stepper.device, Play(envs, env_seed, engine.notes)
        self._learning = self._collecting = 0.0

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
                if stepper.wants_restart:
                    self._play.restart(stepper.iteration)
            else:
                for _ in self._play.steps(stepper):
                    pass
                self._collecting += perf_counter() - began

    def times(self) -> dict[str, float]:
        acting = max(self._collecting - (simulating := self._play.simulating), 0)
        return {"simulating": simulating, "acting": acting, "learning": self._learning}

    def _make_stepper(self, seed: int, device: str) -> Stepper:
        return Stepper(self.engine, seed, device, self._interrupts, self._envs.groups)

    def _learn(self) -> bool:
        try:
            return self._stepper.learn()
        except JaxRuntimeError:  # the state was handed to the program that failed
            self.intact = False
            raise

    def metrics(self) -> list[dict[str, float]]:
        return [self._stepper.metrics() | {"restarts": self._envs.restarts}]

    def recent_return(self) -> float | None:
        return self._stepper.scores.metrics().get("return_mean")

    def arrays(self, member: int) -> dict[str, Any]:
        return self._stepper.arrays() | {"restarts": np.array(self._envs.restarts)}

    def policy(self, member: int) -> Policy:
        return self._stepper.policy()
