"""A batch of simulators that canter made, in this process or in workers."""

import logging
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium
import numpy as np

from canter.core.env import HostEnv, HostStep
from canter.core.errors import SettingError, SimulatorError
from canter.core.infos import Notes, width_of
from canter.core.observations import BadValue, Observation
from canter.core.seeds import derive_seed
from canter.core.spaces import unbatch
from canter.core.spec import Spec
from canter.envs.checks import blame, checked_rewards, checked_start, require_legal_action
from canter.envs.simulators import Recipe, Simulators
from canter.envs.worker import Worker, failure, portable

MOST_FAILURES = 3  # in a row: with no finished episode, or HEALTHY_STEPS steps, between them
HEALTHY_STEPS = 1000

log = logging.getLogger("canter")


class Local:
    """One simulator in this process, with a worker's interface."""

    def __init__(self, recipe: Recipe, made: gymnasium.Env | None, owned: bool) -> None:
        self._recipe, self._owned = recipe, owned
        self._simulators = Simulators([] if made is None else [made])
        self.send("start")

    def __str__(self) -> str:
        return "this process"

    def send(self, command: str, *args: Any) -> None:
        self._command, self._args = command, args

    def receive(self) -> Any:
        try:
            if self._command == "start":
                self._simulators.envs = self._simulators.envs or [self._recipe()]
                return self._simulators.spaces()
            return getattr(self._simulators, self._command)(*self._args)
        except Exception as error:
            raise failure(error) from None

    def step(self, action: Any, keys: Notes) -> list[Any]:
        """`send` and `receive` in one, for the hot path."""
        try:
            return self._simulators.step((action,), keys)
        except Exception as error:
            raise failure(error) from None

    def hang_up(self) -> None:
        pass

    def close(self) -> None:
        if self._owned:
            self._simulators.close()


class Pool(HostEnv):
    """A simulator that raises, dies or hangs is closed and replaced, and its lane skips a step.

    `made` is the first simulator, if it exists already. One that is not `owned` is the user's
    own instance: canter neither closes nor replaces it.
    """

    def __init__(
        self,
        recipe: Recipe,
        num_envs: int,
        workers: int = 0,
        timeout: float = 300.0,
        made: gymnasium.Env | None = None,
        owned: bool = True,
    ) -> None:
        self.num_envs, self.stack, self.workers = num_envs, recipe.frame_stack, workers
        self._recipe, self._timeout, self._owned = recipe, timeout, owned
        self._portable = portable(recipe) if workers else b""
        parts = np.array_split(np.arange(num_envs), workers or num_envs)
        self._lanes = [slice(int(part[0]), int(part[-1]) + 1) for part in parts]
        self._failures = [(0, 0)] * len(parts)  # of each host: how many in a row, and the last step
        self._finished, self._nowhere = np.zeros(num_envs, bool), np.zeros(num_envs, bool)
        self._nowhere.flags.writeable = False
        self._hosts: list[Worker | Local] = []
        self._steps = 0
        try:
            for index in range(len(parts)):
                self._hosts.append(self._start(index, None if index else made))
            self.observation_space, self.action_space = self._agreed_spaces()
            self._spec = Spec(self.observation_space, self.action_space, self.stack)
        except BaseException:
            self.close()
            raise

    @property
    def processes(self) -> list[Worker]:
        return [host for host in self._hosts if isinstance(host, Worker)]

    def reset(self, seed: int) -> Observation:
        if not self._hosts:
            raise SettingError("These environments have been closed. Make new ones.")
        self._seed, self._steps = seed, 0
        seeds = [derive_seed(seed, "lane", lane) for lane in range(self.num_envs)]
        for host, lanes in zip(self._hosts, self._lanes, strict=True):
            host.send("reset", seeds[lanes])
        raws = []
        for index, host in enumerate(self._hosts):
            try:
                raws += host.receive()
            except SimulatorError as error:
                raws += self._replace(index, error)
        return checked_start(self._spec, self._spec.obs.encode_each, raws)

    def step(self, actions: Any) -> HostStep:
        self.send(actions)
        return self.receive()

    def send(self, actions: Any, group: int = 0) -> None:
        self._steps += 1
        self._sent = unbatch(self.action_space, actions)
        if self.workers:
            for worker, lanes in zip(self._hosts, self._lanes, strict=True):
                worker.send("step", self._sent[lanes], self.noting)

    def receive(self, group: int = 0) -> HostStep:
        rows: list[Any] = []
        valid, each, keys = None, self._sent, self.noting
        for index, host in enumerate(self._hosts):
            try:
                rows += host.step(each[index], keys) if isinstance(host, Local) else host.receive()
            except SimulatorError as error:
                starts, blank = self._replace(index, error), np.full(width_of(keys), np.nan)
                rows += [(obs, 0.0, False, False, obs, None, blank) for obs in starts]
                valid = np.ones(self.num_envs, bool) if valid is None else valid
                valid[self._lanes[index]] = False
        try:
            return self._gather(rows, valid)
        except BadValue as error:
            raise blame(error, self._steps) from None

    def call(self, index: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        for host, lanes in zip(self._hosts, self._lanes, strict=True):
            if lanes.start <= index < lanes.stop:
                host.send("call", index - lanes.start, name, args, kwargs)
                try:
                    return host.receive()
                except SimulatorError as error:
                    raise SimulatorError(f"Environment {index} {error}.", error.trace) from None
        raise SettingError(f"There is no environment {index}. Choose 0 to {self.num_envs - 1}.")

    def judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._hosts[0].send("judge", achieved, desired)
        try:
            return self._hosts[0].receive()
        except SimulatorError as error:
            raise SimulatorError(f"Scoring goals, environment 0 {error}.", error.trace) from None

    def close(self) -> None:
        with ExitStack() as stack:
            while self._hosts:
                stack.callback(self._hosts[-1].close)
                self._hosts.pop().hang_up()

    def _gather(self, rows: list[Any], valid: np.ndarray | None) -> HostStep:
        successors, rewards, terminations, truncations, fresh, won, noted = zip(*rows, strict=True)
        reward = checked_rewards(list(rewards), self.num_envs)
        obs = next_obs = self._spec.obs.encode_each(list(successors))
        terminated = truncated = first = self._nowhere
        success = None
        if valid is not None or True in terminations or True in truncations:
            terminated, truncated = np.array(terminations), np.array(truncations)
            first = terminated | truncated
            self._finished |= first
            first = first if valid is None else first | ~valid
            raws = [new if f else old for f, new, old in zip(first, fresh, successors, strict=True)]
            obs = self._spec.obs.encode_each(raws)
            if any(flag is not None for flag in won):
                success = np.array([bool(flag) for flag in won])
        require_legal_action(self._spec, obs)
        step = HostStep(next_obs, reward, terminated, truncated, obs, first, valid, success)
        return step._replace(noted=np.array(noted)) if self.noting else step

    def _start(self, index: int, made: gymnasium.Env | None = None) -> Worker | Local:
        lanes = self._lanes[index]
        if self.workers:
            return Worker(self._portable, lanes.stop - lanes.start, self._timeout)
        return Local(self._recipe, made, self._owned)

    def _agreed_spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        spaces = []
        for index, host in enumerate(self._hosts):
            try:
                spaces.append(host.receive())
            except SimulatorError as error:
                message = f"{self._name(index)} could not start: it {error}."
                raise SimulatorError(message, error.trace) from None
            if spaces[-1] != spaces[0]:
                raise SettingError(
                    f"{self._name(index)} has other spaces than environment 0. Make them equal."
                )
        return spaces[0]

    def _name(self, index: int) -> str:
        first, last = self._lanes[index].start, self._lanes[index].stop - 1
        lanes = f"Environment {first}" + (f" to {last}" if last > first else "")
        return f"{lanes} (in {self._hosts[index]})"

    def _replace(self, index: int, error: SimulatorError) -> list[Any]:
        """Start a failed host afresh, and return its first observations."""
        lanes, (failures, when) = self._lanes[index], self._failures[index]
        if self._finished[lanes].any() or self._steps - when >= HEALTHY_STEPS:
            failures = 0
        self._finished[lanes], original = False, error
        while True:
            failures += 1
            what = f"{self._name(index)} {error} at step {self._steps}"
            if not self._owned or failures >= MOST_FAILURES:
                why = f"It failed {failures} times in a row, so fix the cause."
                if not self._owned:
                    why = "To have it replaced, pass a function that makes it."
                raise SimulatorError(f"{what}. {why}", original.trace or error.trace) from None
            log.warning("%s. Replacing it.", what)
            with suppress(Exception):  # a broken simulator may fail to close as well
                self._hosts[index].close()
            self.restarts += 1
            self._failures[index] = failures, self._steps
            host = self._hosts[index] = self._start(index)
            seeds = [
                derive_seed(self._seed, "restart", self.restarts, n)
                for n in range(lanes.start, lanes.stop)
            ]
            try:
                host.receive()
                host.send("reset", seeds)
                return host.receive()
            except SimulatorError as again:
                error = again
