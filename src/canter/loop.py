"""The one loop that drives a runner, and logs, evaluates and saves."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from canter.analysis.evaluation import Evaluator
from canter.catalogue import name_of
from canter.config import Plan
from canter.core.code import remember
from canter.core.env import Env, HostEnv
from canter.core.errors import CanterError, SettingError, StorageError, diverged
from canter.core.interrupts import Interrupts
from canter.core.seeds import derive_seed
from canter.core.spec import Spec
from canter.envs.sources import is_free, opened
from canter.io.folder import Folder
from canter.progress import Progress
from canter.run import Report, Run, is_finite, starting_weights
from canter.runners.engine import Engine
from canter.runners.fused import FusedRunner
from canter.runners.host import HostRunner
from canter.runners.runner import Runner

CHUNK_SECONDS = 0.2  # how long Ctrl-C and the display may have to wait
CHECKPOINT_SECONDS = 600.0
Saved = Sequence[tuple[dict[str, Any], dict[str, Any]]]  # each seed's arrays and manifest


def label(plan: Plan) -> str:
    env = plan.env
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    return f"{name_of(type(plan.agent))} on {name}"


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
        saved: Saved,
        interrupts: Interrupts,
        progress: bool,
    ) -> None:
        self.plan, self._env, self._seeds, self._claim = plan, env, seeds, claim
        self._env_seed, self._saved, self._interrupts = env_seed, saved, interrupts
        self._progress = Progress(label(plan), plan.options.steps, progress)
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
        stack = options.frame_stack if isinstance(env, Env) else env.stack
        spec = Spec(env.observation_space, env.action_space, stack, plan.agent.action_range)
        lanes = (
            (options.num_envs or plan.agent.usual_envs) if isinstance(env, Env) else env.num_envs
        )
        engine = Engine.of(plan.agent, plan.addons, spec, lanes, options.steps)
        self._weights = {} if self._saved else starting_weights(plan, spec)
        kind = FusedRunner if isinstance(env, Env) else HostRunner
        for _, manifest in self._saved:
            Spec.from_json(manifest["spec"]).require_fit(env.observation_space, env.action_space)
            if (manifest["runner"], manifest["options"]["num_envs"]) != (kind.name, lanes):
                raise SettingError(
                    f"This run had {manifest['options']['num_envs']} environments on the "
                    f"{manifest['runner']} runner, not {lanes} on the {kind.name} one. Resume "
                    "it as it was, or start a new run with init_from."
                )
            if manifest["steps"] >= options.steps + engine.steps_per_iteration:
                raise SettingError(
                    f"This run already has {manifest['steps']:,} steps, and steps is the total. "
                    f"Give a larger number than {options.steps:,}."
                )
        if isinstance(env, Env):
            return FusedRunner(engine, env, self._seeds, options.device, self._interrupts)
        seed, reset = self._seeds[0], self._env_seed
        return HostRunner(engine, env, seed, reset, options.device, self._interrupts)

    def _make_evaluator(self, stack: ExitStack) -> Evaluator | None:
        options, env = self.plan.options, self._env
        if options.eval_every is None:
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
            apart = options.replace(num_envs=options.eval_envs)
            env = stack.enter_context(opened(self.plan.env, apart, 4, seed))
        return Evaluator(env, options.eval_episodes, seed, deterministic=True)

    def _start(self) -> None:
        runner, began = self._runner, time.perf_counter()
        manifests = [manifest for _, manifest in self._saved]
        if manifests:
            runner.restore([arrays for arrays, _ in self._saved], manifests[0]["iteration"])
        else:
            runner.start(self._weights)
        self._compiling = time.perf_counter() - began
        self._folders = self._claim()
        self._best = [m["best"] for m in manifests] or [{"steps": 0} for _ in self._seeds]
        self._earlier = manifests[0]["seconds"] if manifests else 0.0
        self._first = self._logged = self._checkpointed = runner.steps
        self._training_began = self._checkpoint_time = time.perf_counter()
        self._rows: list[dict[str, float]] = [{} for _ in self._seeds]
        self._settings = []
        for seed, folder in zip(self._seeds, self._folders, strict=True):
            facts = {"runner": runner.name, "spec": runner.engine.spec.to_json()}
            self._settings.append(
                member_settings(self.plan, seed, num_envs=runner.engine.lanes) | facts
            )
            remember(self._settings[-1])
            folder.write_settings(self._settings[-1])
        for folder, (arrays, manifest) in zip(self._folders, self._saved, strict=False):
            folder.rewind_metrics(runner.steps)
            folder.write_policy(arrays, manifest)
        self._saved = ()  # free the memory
        self._progress.begin(
            f"with the {runner.name} runner on the {runner.device.platform.upper()}"
        )
        if not manifests:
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
            if runner.steps >= marks["checkpoint"] or (evaluate and self._improved()):
                self._save()
            for member in range(len(self._seeds)):
                yield lambda member=member: self._report(member)  # type: ignore[misc]

    def _log(self, evaluate: bool = False) -> None:
        runner, began = self._runner, time.perf_counter()
        scores = []
        if evaluate and self._evaluator:
            try:
                scores = [self._evaluator(runner.policy(m)) for m in range(len(self._seeds))]
            finally:
                self._evaluating += time.perf_counter() - began
        with self._interrupts:
            timing = {"steps": runner.steps, "seconds": round(self._seconds(), 3)}
            rate = {"steps_per_second": round(self._rate(), 1)}
            self._rows = [timing | rate | metrics for metrics in runner.metrics()]
            for row, score in zip(self._rows, scores, strict=False):
                row |= {"eval_return": score.mean, "eval_episodes": score.episodes}
            if not all(math.isfinite(value) for row in self._rows for value in row.values()):
                runner.intact = False
                raise diverged(runner.steps)
            for folder, row in zip(self._folders, self._rows, strict=True):
                folder.log(row)
            self._logged = runner.steps

    def _improved(self) -> list[int]:
        """The seeds that are at their best now: by evaluation, or else by recent returns."""
        by = "eval_return" if self._evaluator else "return_mean"
        return [
            member
            for member, (row, best) in enumerate(zip(self._rows, self._best, strict=True))
            if best.get("by") != by or row.get(by, -math.inf) >= best["score"]
        ]

    def _save(self) -> None:
        runner, by = self._runner, "eval_return" if self._evaluator else "return_mean"
        with self._interrupts:
            if not all(is_finite(runner.policy(member)) for member in range(len(self._seeds))):
                runner.intact = False
                raise diverged(runner.steps)
            for member in self._improved():
                row = self._rows[member]
                score = {"by": by, "score": row[by]} if by in row else {}
                self._best[member] = {"steps": runner.steps, **score}
            for member, folder in enumerate(self._folders):
                place = {"steps": runner.steps, "iteration": runner.iteration}
                state = {"seconds": self._seconds(), "best": self._best[member]}
                manifest = self._settings[member] | place | state
                folder.save(runner.arrays(member), manifest, self.plan.options.keep_checkpoints)
            self._checkpointed, self._checkpoint_time = runner.steps, time.perf_counter()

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
            self.runs = [
                Run(folder.path, seed, *facts, runner.policy(member))
                for member, (seed, folder) in enumerate(
                    zip(self._seeds, self._folders, strict=True)
                )
            ]

    def _report(self, member: int) -> Report:
        runner, path = self._runner, self._folders[member].path
        return Report(
            self._seeds[member], runner.steps, self._rows[member], path, runner.policy(member)
        )

    def _show(self) -> None:
        self._progress.show(self._runner.steps, self._rate(), self._runner.recent_return())

    def _seconds(self) -> float:
        """Training time over all of the run's sittings, without compilation or evaluation."""
        return self._earlier + time.perf_counter() - self._training_began - self._evaluating

    def _rate(self) -> float:
        return (self._runner.steps - self._first) / (self._seconds() - self._earlier)


def member_settings(plan: Plan, seed: int, **resolved: Any) -> dict[str, Any]:
    """One seed's settings, as those of an ordinary run."""
    return replace(plan, options=plan.options.replace(seed=seed, seeds=None, **resolved)).to_json()
