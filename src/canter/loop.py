"""The one loop that drives a runner, and logs, evaluates and saves."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from canter.analysis.evaluation import scoring
from canter.analysis.scores import Score
from canter.catalogue import name_of
from canter.config import Plan
from canter.core.env import Env, HostEnv
from canter.core.errors import CanterError, SettingError, StorageError, diverged
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy
from canter.core.seeds import derive_seed
from canter.core.spec import FROM_LOG, Spec
from canter.core.trees import named
from canter.io.background import Background
from canter.io.checkpoints import Checkpoint
from canter.io.dashboards import require_dashboards
from canter.io.folder import Folder, policy_part
from canter.judging.judge import Judge, Judging
from canter.keeper import Keeper
from canter.logs.log import Log
from canter.progress import Progress
from canter.run import Report, Run, starting_weights
from canter.runners.priming import absorb, go_online
from canter.runners.runner import Runner, trimmed
from canter.stopping import stop_reason
from canter.stopwatch import Stopwatch
from canter.viewing.playing import record_clip
from canter.viewing.stage import Stage, staged
from canter.wiring import apart, engine_for, runner_for

if TYPE_CHECKING:
    from canter.examiners import Examiners

CHECKPOINT_SECONDS = 600.0
COPIED_BYTES = 2**28
VIDEO_STEPS, VIDEO_WIDTH = 1000, 400
ASIDE = ("evaluating", "filming")  # what a run's `seconds` leave out


class Loop:
    """Trains the seeds that share one runner, each into its own folder.

    `claim` is called once the run is known to work, and returns those folders, locked.
    """

    _stopped: str | None
    _examiners: Examiners | None = None
    _earlier: dict[str, Any]  # the manifest that this sitting goes on from

    def __init__(
        self,
        plan: Plan,
        env: Env | HostEnv | None,
        log: Log | None,
        seeds: Sequence[int],
        env_seed: int,
        claim: Callable[[], Sequence[Folder]],
        saved: Sequence[Checkpoint],
        interrupts: Interrupts,
        progress: bool,
    ) -> None:
        self.plan, self._env, self._seeds, self._claim = plan.with_evaluation(), env, seeds, claim
        self._env_seed, self._saved, self._interrupts = env_seed, saved, interrupts
        self._data_log = log
        label = f"{name_of(type(plan.agent))} on {plan.env_name}"
        self._progress = Progress(label, plan.options.steps, progress)
        self._watch, self._writer = Stopwatch(), Background()
        self.runs: list[Run] = []

    def reports(self) -> Generator[Callable[[], Report]]:
        """Train to the end. However that ends, sound state is saved and `runs` is set."""
        require_dashboards(self.plan.options.tensorboard, self.plan.options.wandb)
        with ExitStack() as stack:
            self._runner = self._make_runner()
            self._evaluator, self._stage = self._make_evaluator(stack), self._make_stage(stack)
            self._judge = self._make_judge()
            stack.enter_context(self._progress.showing())
            stack.callback(self._runner.close)
            with self._watch.timing("compiling"):
                self._runner.launch()
            with self._interrupts:
                stack.callback(self._writer.abandon)
                self._start(stack)
                stack.push(self._finish)
            yield from self._train()

    def _make_runner(self) -> Runner:
        plan, env, log, saved = self.plan, self._env, self._data_log, self._saved
        engine = engine_for(
            plan, env, log, Spec.from_json(saved[0].manifest["spec"]) if saved else None
        )
        self._weights = {} if saved else starting_weights(plan, engine.spec)
        self._data = log.dataset(engine.spec) if log else None
        how = self._seeds, self._env_seed, self._interrupts
        runner = runner_for(plan, engine, env, self._data, *how)
        for checkpoint in saved:
            _require_continuable(checkpoint.manifest, runner)
        if (
            log
            and saved
            and (saved[0].manifest.get("log") or {}).get("checksum") != log.facts["checksum"]
        ):
            self._progress.say("This is not the log that the run had so far.")
        if log and engine.spec.origin == FROM_LOG:
            self._progress.say(f"From the log's values: {engine.spec}")
        return runner

    def _make_judge(self) -> Judge | None:
        options, log = self.plan.options, self._data_log
        if not (options.ope_every and log):
            return None
        how = Judging(seed=options.seed, device=options.device)
        return Judge(log, self._runner.engine.spec, how, options.validation * self.plan.is_offline)

    def _make_evaluator(self, stack: ExitStack) -> Callable[[Policy], Score] | None:
        options = self.plan.options
        if not (options.eval_every and options.eval_episodes):
            return None
        making = apart(self.plan, self._env, "Evaluation")
        how = options.eval_episodes, derive_seed(options.seed, "periodic evaluation"), None
        device = "auto" if options.actors else options.device  # that one is the learners'
        opening = partial(scoring, self.plan.env, making, *how, device, options.all_measures)
        if not options.actors or options.eval_workers == 0:
            return stack.enter_context(opening())
        from canter.examiners import Examiners

        self._examiners = Examiners(self._runner, opening)  # type: ignore[arg-type]
        return None

    def _make_stage(self, stack: ExitStack) -> Stage | None:
        if not self.plan.options.video_every:
            return None
        making = apart(self.plan, self._env, "video_every")
        return stack.enter_context(staged(self.plan.env, making, 0))

    def _start(self, stack: ExitStack) -> None:
        runner, saved = self._runner, self._saved
        with self._watch.timing("compiling"):
            if saved and saved[0].manifest["runner"] == runner.name:
                runner.restore([one.arrays for one in saved], saved[0].manifest["iteration"])
            else:
                runner.start(self._weights)
                if self._data and not self.plan.is_offline:
                    absorb(runner, self._data.transitions())
                if saved:
                    go_online(runner, saved[0].arrays, saved[0].manifest["steps"])
        self._saved, self._earlier = (), saved[0].manifest if saved else {"seconds": 0.0}
        self._first = self._logged = self._checkpointed = runner.steps
        self._training_began = self._checkpoint_time = time.perf_counter()
        lanes = {} if self.plan.is_offline else {"num_envs": runner.engine.lanes}
        plans = [self.plan.of_seed(seed, **lanes) for seed in self._seeds]
        parameters = runner.policy(0).parameters
        self._found = self._data_log.facts if self._data_log else self._earlier.get("log")
        facts = {"runner": runner.name, "parameters": parameters, "log": self._found}
        with self._watch.timing("logging"):
            self._keepers = [
                Keeper(folder, plan, runner.engine.spec, **facts)
                for plan, folder in zip(plans, self._claim(), strict=True)
            ]
            for keeper, checkpoint in zip(self._keepers, saved, strict=False):
                keeper.go_back_to(checkpoint)
            for keeper in self._keepers:
                stack.enter_context(keeper.folder.logging())
                stack.enter_context(keeper.open_dashboards())
                stack.callback(keeper.give_up_scores)
        where = runner.platform.upper()
        self._progress.begin(f"with the {runner} on the {where}: {parameters:,} parameters")
        self._stopped = stop_reason(self._keepers[0].rows, self.plan.options)
        goes_on = runner.steps < self.plan.options.steps and not self._stopped
        if not saved:
            self._save()
            self._await_writer()  # a folder that cannot hold a run fails before training
        elif self._earlier["runner"] in ("host", "ray") and goes_on:
            self._progress.say("Simulators cannot be restored, so each starts a new episode.")

    def _train(self) -> Iterator[Callable[[], Report]]:
        runner, options, total = self._runner, self.plan.options, self.plan.options.steps
        periods = {
            "log": options.log_every or math.ceil(total / 100),
            "checkpoint": options.checkpoint_every or math.ceil(total / 10),
            "eval": options.eval_every or total,
            "ope": options.ope_every or total,
            "video": options.video_every or total,
        }
        while runner.steps < total and not self._stopped:
            marks = {job: min((runner.steps // n + 1) * n, total) for job, n in periods.items()}
            for seconds in runner.chunks_until(min(marks.values())):
                self._watch.spent["training"] += seconds
                self._writer.check()
                if self._progress.is_due():
                    self._show()
                if time.perf_counter() - self._checkpoint_time > CHECKPOINT_SECONDS:
                    marks["checkpoint"] = runner.steps
                    break
            evaluate = bool(self._evaluator or self._examiners) and runner.steps >= marks["eval"]
            judge = self._judge is not None and runner.steps >= marks["ope"]
            self._log(evaluate, judge)
            late = self._take_scores(options.may_stop or runner.steps >= total)
            if self._stage and (self._stopped or runner.steps >= marks["video"]):
                self._film(self._stage)
            scored = judge or (evaluate and not self._examiners)
            improved = scored and any(keeper.at_best for keeper in self._keepers)
            if improved or late or self._stopped or runner.steps >= marks["checkpoint"]:
                self._save()
            for member in range(len(self._seeds)):
                yield partial(self._report, member)

    def _log(self, evaluate: bool = False, judge: bool = False) -> None:
        runner, scores, estimates = self._runner, [], {}
        if judge and self._judge:
            with self._watch.timing("evaluating"):
                estimates = self._judge(runner.policy(0)).metrics()
        if evaluate and self._evaluator:
            with self._watch.timing("evaluating"):
                scores = [self._evaluator(policy) for policy in self._policies()]
        with self._interrupts, self._watch.timing("logging"):
            timing = {"steps": runner.steps, "seconds": round(self._seconds(), 3)}
            rate = {"steps_per_second": round(self._rate(), 1)}
            rows = [timing | rate | metrics | estimates for metrics in runner.metrics()]
            self._require_finite(math.isfinite(value) for row in rows for value in row.values())
            for row, score in zip(rows, scores, strict=False):
                row |= score.metrics()
                self._announce(score, runner.steps)
            if evaluate and self._examiners:
                self._examiners.submit(runner.policy(0), rows[0])
            for keeper, row in zip(self._keepers, rows, strict=True):
                keeper.log(row, awaits_score=evaluate and bool(self._examiners))
            self._logged = runner.steps
            if scores:  # seeds that may stop train alone
                self._stopped = stop_reason(self._keepers[0].rows, self.plan.options)

    def _take_scores(self, everything: bool) -> bool:
        """Those that evaluation workers have found, and whether there are any."""
        if not self._examiners:
            return False
        with self._watch.timing("evaluating"):
            exams, (keeper,) = self._examiners.finished(everything), self._keepers
        for exam in exams:
            assert exam.score is not None
            self._await_writer()
            with self._interrupts, self._watch.timing("logging"):
                arrays = named({"state": {"policy": exam.policy.pure}})
                keeper.scored(exam.row, exam.score.metrics(), jax.tree.map(np.asarray, arrays))
                self._announce(exam.score, int(exam.row["steps"]))
                self._stopped = stop_reason(keeper.rows, self.plan.options)
        return bool(exams)

    def _announce(self, score: Score, steps: int) -> None:
        if score.train:
            self._progress.say(f"At {steps:,} steps: {score.brief}")

    def _film(self, stage: Stage) -> None:
        with self._watch.timing("filming"):
            for keeper, policy in zip(self._keepers, self._policies(), strict=True):
                path = keeper.folder.video_path(self._runner.steps)
                record_clip(policy, stage, path, VIDEO_STEPS, VIDEO_WIDTH)

    def _save(self) -> None:
        """A small state is copied, and written while training goes on."""
        runner = self._runner
        with self._interrupts, self._watch.timing("saving"):
            self._writer.wait()
            states, lengths = zip(
                *(trimmed(runner.arrays(m)) for m in range(len(self._seeds))), strict=True
            )
            weights = (x for state in states for x in policy_part(state).values())
            self._require_finite(np.isfinite(x).all() for x in weights)
            about: dict[str, Any] = {
                "iteration": runner.iteration,
                "seconds": self._seconds(),
                "times": self._watch.totals(self._earlier.get("times", {}), runner.times()),
                "stopped": self._stopped,
                "lengths": lengths[0],
            }
            pairs = list(zip(self._keepers, states, strict=True))
            if sum(x.nbytes for state in states for x in state.values()) <= COPIED_BYTES:
                copies = [(k, {name: x.copy() for name, x in state.items()}) for k, state in pairs]
                self._writer.start([k.saving(state, runner.steps, **about) for k, state in copies])
            else:
                for keeper, state in pairs:
                    keeper.saving(state, runner.steps, **about)()
            self._checkpointed, self._checkpoint_time = runner.steps, time.perf_counter()

    def _await_writer(self) -> None:
        with self._interrupts, self._watch.timing("saving"):
            self._writer.wait()

    def _require_finite(self, checks: Iterable[bool]) -> None:
        if not all(checks):
            self._runner.intact = False
            raise diverged(self._runner.steps)

    def _policies(self) -> list[Policy]:
        return [self._runner.policy(member) for member in range(len(self._seeds))]

    def _finish(self, _: object, error: BaseException | None, __: object) -> None:
        runner = self._runner
        with self._interrupts:
            if not runner.intact or isinstance(error, StorageError):
                return
            # After a fault, that fault is the news, not a second one from trying to save.
            with suppress(*([CanterError] if isinstance(error, Exception) else [])):
                if runner.steps > self._logged:
                    self._log()
                if runner.steps > self._checkpointed:
                    self._save()
                self._await_writer()
            self._show()
            timing = (
                time.perf_counter() - self._watch.began,
                self._watch.spent["compiling"],
                self._rate(),
            )
            facts = runner.name, runner.platform, runner.steps, *timing
            members = zip(self._keepers, self._seeds, self._policies(), strict=True)
            self.runs = [
                Run(k.folder.path, seed, *facts, policy, self._stopped, self._found)
                for k, seed, policy in members
            ]

    def _report(self, member: int) -> Report:
        self._await_writer()  # the caller may look in the folder
        keeper, policy = self._keepers[member], self._runner.policy(member)
        seed, row, note = self._seeds[member], keeper.row, partial(keeper.note, keeper.row)
        return Report(seed, self._runner.steps, row, keeper.folder.path, policy, note)

    def _show(self) -> None:
        self._progress.show(self._runner.steps, self._rate(), self._runner.standing())

    def _seconds(self) -> float:
        """Training time over all of the run's sittings, without compilation or evaluation."""
        aside = sum(self._watch.spent[job] for job in ASIDE)
        return self._earlier["seconds"] + time.perf_counter() - self._training_began - aside

    def _rate(self) -> float:
        return (self._runner.steps - self._first) / (self._seconds() - self._earlier["seconds"])


def _require_continuable(manifest: dict[str, Any], runner: Runner) -> None:
    engine = runner.engine
    Spec.from_json(manifest["spec"]).require_fit(engine.spec.obs.space, engine.spec.actions.space)
    before, now = (manifest["options"]["num_envs"], manifest["runner"]), (engine.lanes, runner.name)
    if before[1] == "offline" != runner.name and manifest["steps"] >= engine.total_steps:
        raise SettingError(
            f"This run has made {manifest['steps']:,} updates, and steps online are counted on "
            "from there. Give a larger total with --steps."
        )
    if before != now and before[1] != "offline":
        raise SettingError(
            f"This run had {before[0]} environments on the {before[1]} runner, not {now[0]} on "
            f"the {now[1]} one. Resume it as it was, or start a new run with init_from."
        )
    changed = manifest["options"]["steps"] != engine.total_steps
    if changed and manifest["steps"] >= engine.total_steps + runner.stride:
        raise SettingError(
            f"This run already has {manifest['steps']:,} steps, and steps is the total. "
            f"Give a larger number than {engine.total_steps:,.0f}."
        )
