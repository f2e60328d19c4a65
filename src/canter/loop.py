"""The one loop that drives a runner, and logs, evaluates and saves."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from canter.analysis.evaluation import scoring
from canter.analysis.scores import Score
from canter.catalogue import name_of
from canter.config import Plan
from canter.core.env import Env, HostEnv
from canter.core.errors import CanterError, SettingError, StorageError, diverged
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy
from canter.core.seeds import derive_seed
from canter.core.spec import Spec
from canter.envs.protocols import origin_of
from canter.envs.sources import is_free
from canter.io.checkpoints import Checkpoint
from canter.io.folder import Folder
from canter.keeper import Keeper
from canter.progress import Progress
from canter.run import Report, Run, is_finite, starting_weights
from canter.runners.engine import Engine
from canter.runners.fused import FusedRunner
from canter.runners.host import HostRunner
from canter.runners.runner import Runner

CHUNK_SECONDS = 0.2  # how long Ctrl-C and the display may have to wait
CHECKPOINT_SECONDS = 600.0


class Loop:
    """Trains the seeds that share one runner, each into its own folder.

    `claim` is called once the run is known to work, and returns those folders, locked.
    """

    def __init__(
        self,
        plan: Plan,
        env: Env | HostEnv,
        seeds: Sequence[int],
        env_seed: int,
        claim: Callable[[], Sequence[Folder]],
        saved: Sequence[Checkpoint],
        interrupts: Interrupts,
        progress: bool,
    ) -> None:
        self.plan, self._env, self._seeds, self._claim = plan.with_evaluation(), env, seeds, claim
        self._env_seed, self._saved, self._interrupts = env_seed, saved, interrupts
        label = f"{name_of(type(plan.agent))} on {plan.env_name}"
        self._progress = Progress(label, plan.options.steps, progress)
        self._began, self._evaluating = time.perf_counter(), 0.0
        self.runs: list[Run] = []

    def reports(self) -> Generator[Callable[[], Report], None, None]:
        """Train to the end. However that ends, sound state is saved and `runs` is set."""
        with ExitStack() as stack:
            self._runner = self._make_runner()
            self._evaluator = self._make_evaluator(stack)
            stack.enter_context(self._progress.showing())
            with self._interrupts:
                self._start()
                stack.push(self._finish)
            yield from self._train()

    def _make_runner(self) -> Runner:
        plan, env, options = self.plan, self._env, self.plan.options
        stack = options.frame_stack or 1 if isinstance(env, Env) else env.stack
        spaces = env.observation_space, env.action_space
        origin = origin_of(plan.env, options.env_kwargs)
        spec = plan.agent.spec(*spaces, stack=stack, overlay=plan.protocol.overlay, origin=origin)
        lanes = env.num_envs if isinstance(env, HostEnv) else options.num_envs
        engine = Engine.of(
            plan.agent, plan.addons, spec, lanes or plan.agent.usual_envs, options.steps
        )
        self._weights = {} if self._saved else starting_weights(plan, spec)
        for checkpoint in self._saved:
            _require_continuable(checkpoint.manifest, engine, isinstance(env, Env))
        if isinstance(env, Env):
            return FusedRunner(engine, env, self._seeds, options.device, self._interrupts)
        seed, reset = self._seeds[0], self._env_seed
        return HostRunner(engine, env, seed, reset, options.device, self._interrupts)

    def _make_evaluator(self, stack: ExitStack) -> Callable[[Policy], Score] | None:
        options, env = self.plan.options, self._env
        if not options.eval_every:
            return None
        seed = derive_seed(options.seed, "periodic evaluation")
        if isinstance(env, HostEnv):
            if not (isinstance(self.plan.env, str | Env) or callable(self.plan.env)):
                raise SettingError(
                    "eval_every needs simulators apart from the training ones. Pass the "
                    "environment as an id or a function."
                )
            if options.eval_envs is None and not is_free(self.plan.env):
                raise SettingError(
                    "eval_every needs simulators apart from the training ones, and canter makes "
                    "none unasked. Allow one more with eval_envs=1."
                )
        levels = self.plan.protocol.has_levels
        kwargs = {n: x for n, x in options.env_kwargs.items() if not (levels and n == "split")}
        lanes = options.eval_envs or (None if levels else 4)
        apart = options.replace(num_envs=lanes, env_groups=1, env_kwargs=kwargs)
        assert options.eval_episodes is not None
        episodes, device = options.eval_episodes, options.device
        return stack.enter_context(scoring(self.plan.env, apart, episodes, seed, device=device))

    def _start(self) -> None:
        runner, began, saved = self._runner, time.perf_counter(), self._saved
        if saved:
            runner.restore([one.arrays for one in saved], saved[0].manifest["iteration"])
        else:
            runner.start(self._weights)
        self._compiling, self._saved = time.perf_counter() - began, ()
        self._earlier = saved[0].manifest["seconds"] if saved else 0.0
        self._first = self._logged = self._checkpointed = runner.steps
        self._training_began = self._checkpoint_time = time.perf_counter()
        plans = [self.plan.of_seed(seed, num_envs=runner.engine.lanes) for seed in self._seeds]
        self._keepers = [
            Keeper(folder, plan, runner.engine.spec, runner=runner.name)
            for plan, folder in zip(plans, self._claim(), strict=True)
        ]
        for keeper, checkpoint in zip(self._keepers, saved, strict=False):
            keeper.go_back_to(checkpoint)
        where = runner.device.platform.upper()
        self._progress.begin(f"with the {runner.name} runner on the {where}")
        if not saved:
            self._save()
        elif runner.name == "host" and runner.steps < self.plan.options.steps:
            self._progress.say("Simulators cannot be restored, so each starts a new episode.")

    def _train(self) -> Iterator[Callable[[], Report]]:
        runner, options = self._runner, self.plan.options
        size, total, chunk = runner.engine.steps_per_iteration, options.steps, 1
        periods = {
            "log": options.log_every or math.ceil(total / 100),
            "checkpoint": options.checkpoint_every or math.ceil(total / 10),
            "eval": options.eval_every or total,
        }
        while runner.steps < total:
            marks = {job: min((runner.steps // n + 1) * n, total) for job, n in periods.items()}
            while (left := -(-min(marks.values()) // size) - runner.iteration) > 0:
                count, began = min(chunk, left), time.perf_counter()
                runner.advance(count)
                now = time.perf_counter()
                chunk = max(int(count * CHUNK_SECONDS / (now - began)), 1)
                if self._progress.is_due():
                    self._show()
                if now - self._checkpoint_time > CHECKPOINT_SECONDS:
                    marks["checkpoint"] = runner.steps
            evaluate = self._evaluator is not None and runner.steps >= marks["eval"]
            self._log(evaluate)
            improved = evaluate and any(keeper.at_best for keeper in self._keepers)
            if improved or runner.steps >= marks["checkpoint"]:
                self._save()
            for member in range(len(self._seeds)):
                yield partial(self._report, member)

    def _log(self, evaluate: bool = False) -> None:
        runner, began = self._runner, time.perf_counter()
        scores = []
        if evaluate and self._evaluator:
            try:
                scores = [self._evaluator(policy) for policy in self._policies()]
            finally:
                self._evaluating += time.perf_counter() - began
        with self._interrupts:
            timing = {"steps": runner.steps, "seconds": round(self._seconds(), 3)}
            rate = {"steps_per_second": round(self._rate(), 1)}
            rows = [timing | rate | metrics for metrics in runner.metrics()]
            self._require_finite(math.isfinite(value) for row in rows for value in row.values())
            for row, score in zip(rows, scores, strict=False):
                row |= score.metrics()
                if score.train:
                    self._progress.say(f"At {runner.steps:,} steps: {score.brief}")
            for keeper, row in zip(self._keepers, rows, strict=True):
                keeper.log(row)
            self._logged = runner.steps

    def _save(self) -> None:
        runner = self._runner
        with self._interrupts:
            self._require_finite(map(is_finite, self._policies()))
            place = {"iteration": runner.iteration, "seconds": self._seconds()}
            for member, keeper in enumerate(self._keepers):
                keeper.save(runner.arrays(member), runner.steps, **place)
            self._checkpointed, self._checkpoint_time = runner.steps, time.perf_counter()

    def _require_finite(self, checks: Iterable[bool]) -> None:
        if not all(checks):
            self._runner.intact = False
            raise diverged(self._runner.steps)

    def _policies(self) -> list[Policy]:
        return [self._runner.policy(member) for member in range(len(self._seeds))]

    def _finish(self, _: object, error: BaseException | None, __: object) -> None:
        runner = self._runner
        if not runner.intact or isinstance(error, StorageError):
            return
        with self._interrupts:
            # After a fault, that fault is the news, not a second one from trying to save.
            with suppress(*([CanterError] if isinstance(error, Exception) else [])):
                if runner.steps > self._logged:
                    self._log()
                if runner.steps > self._checkpointed:
                    self._save()
            self._show()
            timing = time.perf_counter() - self._began, self._compiling, self._rate()
            facts = runner.name, runner.device.platform, runner.steps, *timing
            members = zip(self._keepers, self._seeds, self._policies(), strict=True)
            self.runs = [Run(k.folder.path, seed, *facts, policy) for k, seed, policy in members]

    def _report(self, member: int) -> Report:
        keeper, policy = self._keepers[member], self._runner.policy(member)
        return Report(
            self._seeds[member], self._runner.steps, keeper.row, keeper.folder.path, policy
        )

    def _show(self) -> None:
        self._progress.show(self._runner.steps, self._rate(), self._runner.recent_return())

    def _seconds(self) -> float:
        """Training time over all of the run's sittings, without compilation or evaluation."""
        return self._earlier + time.perf_counter() - self._training_began - self._evaluating

    def _rate(self) -> float:
        return (self._runner.steps - self._first) / (self._seconds() - self._earlier)


def _require_continuable(manifest: dict[str, Any], engine: Engine, fused: bool) -> None:
    Spec.from_json(manifest["spec"]).require_fit(engine.spec.obs.space, engine.spec.actions.space)
    before = manifest["options"]["num_envs"], manifest["runner"]
    now = engine.lanes, (FusedRunner if fused else HostRunner).name
    if before != now:
        raise SettingError(
            f"This run had {before[0]} environments on the {before[1]} runner, not {now[0]} on "
            f"the {now[1]} one. Resume it as it was, or start a new run with init_from."
        )
    if manifest["steps"] >= engine.total_steps + engine.steps_per_iteration:
        raise SettingError(
            f"This run already has {manifest['steps']:,} steps, and steps is the total. "
            f"Give a larger number than {engine.total_steps:,.0f}."
        )
