"""New and resumed jobs: which seeds train together, and in which folders."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv

from canter.catalogue import name_of
from canter.config import Plan
from canter.core.code import require_trust
from canter.core.env import Env, HostEnv
from canter.core.errors import SettingError
from canter.core.interrupts import Interrupts
from canter.core.observations import Observations
from canter.core.parsing import coerce
from canter.core.seeds import derive_seed
from canter.envs.sources import opened
from canter.io.folder import Folder, fresh_path, newest_checkpoints, require_vacant
from canter.logs.log import Log
from canter.loop import Loop
from canter.progress import Progress
from canter.run import Interrupted, Report, Run, Runs
from canter.wiring import log_of

Reports = Generator[Callable[[], Report]]


class Job:
    """Seeds train together on a JAX environment without images, and otherwise in turn.

    One seed on images fills a device by itself, and several would multiply its memory. Seeds
    that may stop early each do so at their own step.
    """

    def __init__(self, progress: bool) -> None:
        self._progress, self._interrupts = coerce("progress", progress, bool), Interrupts()
        self._locks, self.runs = ExitStack(), list[Run]()
        self._sittings: list[Run] = []  # one run of each set that trained together
        self._root: Folder | None = None
        self._folders: dict[int, Folder] = {}

    @property
    def result(self) -> Run | Runs:
        assert self._root is not None
        single = self.runs[0].path == self._root.path
        seconds = sum(run.seconds for run in self._sittings)
        compiling = sum(run.compile_seconds for run in self._sittings)
        return self.runs[0] if single else Runs(self._root.path, self.runs, seconds, compiling)

    def new(self, plan: Plan) -> Reports:
        plan.require_teacher()
        if plan.out is not None:
            require_vacant(plan.out)
        options = plan.options
        seeds = range(options.seed, options.seed + (options.seeds or 1))

        def claim() -> None:
            label = f"{name_of(type(plan.agent))}-{plan.env_name}"
            self._root = root = Folder(plan.out or fresh_path(label))
            self._locks.enter_context(root.locked())
            require_vacant(root.path)
            for seed in seeds:
                folder = Folder(root.path / f"seed-{seed}") if options.seeds else root
                if options.seeds:
                    self._locks.enter_context(folder.locked())
                    folder.write_settings(plan.of_seed(seed).to_json())  # so it can be resumed
                self._folders[seed] = folder

        return self._watched(self._train(plan, seeds, claim))

    def resumed(self, path: Path, changes: Mapping[str, Any], trust: bool) -> Reports:
        def groups() -> Reports:
            self._root = Folder(path)
            alike: list[tuple[Plan, list[int]]] = []
            for folder in self._root.members():
                self._locks.enter_context(folder.locked())
                stored = folder.read_settings()
                if stored.get("runner") == "trainer":
                    raise SettingError(f"{path} has no environment. Use canter.Trainer.load.")
                plan = Plan.from_json(stored, changes, trust)
                plan.require_teacher()
                if (address := plan.options.address) and "address" not in changes:
                    require_trust(address, "address", trust, "the cluster")
                seed = plan.options.seed
                self._folders[seed] = folder
                if alike and alike[-1][0].of_seed(seed) == plan:
                    alike[-1][1].append(seed)
                else:
                    alike.append((plan, [seed]))
            for plan, seeds in alike:
                yield from self._train(plan, seeds, lambda: None)

        return self._watched(groups())

    def continued(self, plan: Plan) -> Reports:
        """One seed's plan, from wherever its folder has got to. The folder must be this plan's."""
        assert plan.out is not None
        folder, seed = Folder(plan.out), plan.options.seed
        if not folder.is_run():
            return self.new(plan)

        def reports() -> Reports:
            self._locks.enter_context(folder.locked())
            self._root = self._folders[seed] = folder
            yield from self._train(plan, [seed], lambda: None)

        return self._watched(reports())

    def _train(self, plan: Plan, seeds: Sequence[int], claim: Callable[[], None]) -> Reports:
        waiting, log = list(seeds), cache(partial(self._read, plan))
        while waiting:
            first = self._folders.get(waiting[0])
            # A resumed run's simulators get new seeds, so that they do not replay old episodes.
            reached = max(first.checkpoints.steps(), default=0) if first else 0
            env_seed = derive_seed(waiting[0], "env", reached)
            with _environment(plan, env_seed) as env:
                light = isinstance(env, Env) and _is_light(env)
                alone = (
                    plan.options.may_stop or plan.options.data or plan.options.actors or not light
                )
                together = not alone and self._in_step(waiting)
                group, waiting = (waiting, []) if together else (waiting[:1], waiting[1:])
                folders = partial(self._claimed, group, claim)
                saved = newest_checkpoints(folders()) if first else []
                played = saved and saved[0].manifest["runner"] != "offline"
                data = log() if plan.options.ope_every or not played else None  # its replay has it
                how = self._interrupts, self._progress
                loop = Loop(plan, env, data, group, env_seed, folders, saved, *how)
                del saved  # the loop lets go of these arrays once they are on the device
                try:
                    yield from loop.reports()
                finally:
                    self.runs += loop.runs
                    self._sittings += loop.runs[:1]

    def _read(self, plan: Plan) -> Log | None:
        if log := log_of(plan):
            Progress("", 0, self._progress).say(str(log))
        return log

    def _claimed(self, seeds: Sequence[int], claim: Callable[[], None]) -> list[Folder]:
        if not self._folders:
            claim()
        return [self._folders[seed] for seed in seeds]

    def _in_step(self, seeds: Sequence[int]) -> bool:
        """Whether these seeds can go on from one step, with no seed losing much."""
        if not self._folders:
            return True
        steps = [self._folders[seed].checkpoints.steps() for seed in seeds]
        return not all(steps) or bool(set.intersection(*(set(s[-2:]) for s in steps)))

    def _watched(self, reports: Reports) -> Reports:
        """Handle Ctrl-C while canter works, and leave it alone while the caller does."""
        with self._locks, closing(reports):
            while True:
                try:
                    with self._interrupts.watching():
                        report = next(reports, None)
                except KeyboardInterrupt:
                    if not self.runs:
                        raise
                    raise Interrupted(self.result) from None
                if report is None:
                    return
                yield report


@contextmanager
def _environment(plan: Plan, seed: int) -> Iterator[Env | HostEnv | None]:
    """Offline or on Ray, it only gives its spaces, and is closed before others are opened."""
    if plan.env is None:
        yield None
        return
    played = not (plan.is_offline or plan.options.actors)
    whole = played or isinstance(plan.env, HostEnv | VectorEnv)
    options, usual = (
        (plan.options, plan.agent.usual_envs) if whole else (plan.options.plain(None), 1)
    )
    with opened(plan.env, options, usual, seed) as env:
        if played:
            yield env
            return
    yield env


def _is_light(env: Env) -> bool:
    fields = Observations(env.observation_space).fields
    return not env.costly_reset and all(field.kind != "image" for field in fields)
