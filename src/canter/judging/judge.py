"""Judging policies by one log."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from canter.addons.normalize import NormalizeObs
from canter.agents.needs import MOST_ACTIONS
from canter.analysis.statistics import Estimate, student_reach
from canter.core.agent import Agent
from canter.core.errors import DataError
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy, PurePolicy
from canter.core.settings import Count, Natural, Settings, Share
from canter.core.spec import FROM_LOG, Spec
from canter.core.trees import filled, named
from canter.core.types import Trajectory
from canter.judging import passes
from canter.judging.estimators import FEW, NAMES, Steps, weigh
from canter.judging.fqe import FQE, SPLITS
from canter.judging.logger import Logger
from canter.judging.survey import Survey
from canter.judging.valuation import ERRORS, SLACK, TITLES, Valuation, doubts_of
from canter.logs.fitting import widened
from canter.logs.log import Log
from canter.replay.dataset import LAST, TIME, Dataset
from canter.replay.store import Store
from canter.runners.engine import Engine
from canter.runners.offline import OfflineRunner, offline_engine

LOGGER_STEPS = 3000


class Judging(Settings):
    gamma: Share = 1.0
    deterministic: bool = True
    fqe_steps: Count | None = None  # by default, more for longer episodes
    fqe_hidden: tuple[Count, ...] = (64, 64)
    seed: Natural = 0
    device: str = "auto"


class Judge:
    """With a `held_out` share, only the episodes that training left out are judged by.

    Judges that are given the same `programs` compile each one once.
    """

    def __init__(
        self,
        log: Log,
        spec: Spec,
        how: Judging,
        held_out: float = 0.0,
        programs: dict[Any, Any] | None = None,
    ) -> None:
        if log.is_shuffled:
            raise DataError(
                f"The rows of {log.label} do not follow one another, so it has no episodes to "
                "judge by. Give it the columns episode and step."
            )
        if spec.origin == FROM_LOG:  # this log may hold actions that the policy's own lacked
            spec = spec.with_actions(widened(spec.actions.space, log.extents))
        self._how, self._all, self._notes = how, log.dataset(spec), list[str]()
        self._programs, self._held_out = {} if programs is None else programs, held_out
        self._logged, self._logger = log.has_probabilities, None
        if not (log.counts["terminated"] or log.counts["truncated"]):
            self._notes.append("No episode has a flag at its end, so each ends with its last row.")
            source = self._all.source
            self._all = replace(self._all, source=lambda *span: _ending(source(*span)))
        self._survey = survey = Survey(self._chosen(self._all), how.gamma)
        if survey.unfinished:
            self._notes.append(
                f"{survey.unfinished:,} episodes are unfinished. In importance sampling, those "
                "that outlast them stand in for them."
            )

    def __call__(self, policy: Policy) -> Valuation:
        how, survey, actions = self._how, self._survey, self._all.spec.actions
        has_ratios = not (how.deterministic and actions.dimensions)
        tabulated = math.prod(actions.sizes) <= MOST_ACTIONS
        data = self._with_intents(policy, tabulated)
        if self._logger is None and not (self._logged and has_ratios):
            self._logger = self._fitted(Logger(), self._all, LOGGER_STEPS)
        scores, coverage, covered = self._ratios(data, has_ratios)
        reasons, notes, direct = dict[str, str](), list(self._notes), None
        if not covered:
            reasons = dict.fromkeys(
                TITLES,
                f"The log cannot tell: in its states, it has tried only {coverage:.0%} of the "
                "policy's actions. Record a log of a policy that explores more, or is nearer.",
            )
        elif not tabulated or survey.episodes + survey.unfinished < FEW:
            needs = f"{FEW} episodes or more" if tabulated else f"at most {MOST_ACTIONS} choices"
            reasons = dict.fromkeys(["dm", "dr"], f"Fitted Q evaluation needs {needs}.")
        guesses = None
        if "dm" not in reasons:
            guesses, direct = self._values(data, policy.memory_size)

        def episodes() -> Iterator[Steps]:
            def more(start: int, stop: int) -> dict[str, np.ndarray]:
                return scores.read(start, stop) | (guesses.read(start, stop) if guesses else {})

            for rows in survey.whole_episodes(more):
                q, v = (rows.get(name, 0 * rows["reward"]) for name in "qv")
                yield Steps(rows[TIME], rows["reward"], rows["log_ratio"], rows["share"], q, v)

        weighed = weigh(episodes, survey.horizon, how.gamma)
        doubts, remarks = doubts_of(weighed)
        if not has_ratios:
            reason = (
                "Importance sampling cannot tell: no logged action is exactly a greedy continuous "
                "one. It can judge sampled actions."
            )
            doubts, remarks = dict.fromkeys(NAMES, reason), []
        if not self._logged:
            notes.append(
                "The log has no action_prob, so the logging policy was fitted to it. The "
                "intervals leave out the error of that fit."
            )
        found, reasons = weighed.estimates | {"dm": direct}, doubts | reasons
        return Valuation(
            {name: None if name in reasons else found[name] for name in TITLES},
            reasons,
            weighed.effective_size,
            weighed.episodes,
            coverage,
            survey.horizon,
            how.gamma,
            how.deterministic,
            not self._logged,
            survey.logged_return,
            remarks + notes,
        )

    def _chosen(self, data: Dataset) -> Dataset:
        return data.split(self._held_out)[1] if self._held_out else data

    def _with_intents(self, policy: Policy, tabulated: bool) -> Dataset:
        store, pure, like = Store(), jax.tree.map(np.asarray, policy.pure), {}
        found = passes.intents(pure, policy.spec, self._all, self._how.deterministic, tabulated)
        for parts in found:
            store.append(named(like := dict(zip(("policy", "now", "next"), parts, strict=True))))

        def extras(start: int, stop: int) -> dict[str, Any]:
            rows = filled(like, store.read(start, stop))
            scale = jax.tree.map(lambda x: np.full(len(rows["policy"]), x), self._survey.scale)
            return rows | {"scale": scale}

        return self._chosen(self._all.with_extras(extras))

    def _ratios(self, data: Dataset, has_ratios: bool) -> tuple[Store, float, bool]:
        """Each step's log ratio, the share of the policy's actions that the log covers, and
        whether that will do, both at the starts of episodes and over all steps.

        A step's ratio averages that share, whatever the two policies are.
        """
        store, moments = Store(), np.zeros((2, 3))
        for steps, unpadded in passes.each_batch(data):
            extras = unpadded(steps.extras)
            if self._logger is not None:
                fitted, usual = unpadded(passes.by_logger(self._logger, steps))
            log_ratio = extras["policy"] - np.float64(
                extras["log_prob"] if self._logged else fitted
            )
            log_ratio[np.isneginf(extras["policy"])] = -np.inf
            store.append({"log_ratio": log_ratio})
            share = np.exp(np.minimum(log_ratio, 100)) if has_ratios else usual
            moments += [[len(x), x.sum(), x @ x] for x in (share, share[extras[TIME] == 0])]
        count, total, squares = moments.T
        mean = total / count
        error = np.sqrt(np.maximum(squares / count - mean**2, 0) / count)
        short = (mean + ERRORS * error < 1 - SLACK) & (count >= FEW)
        return store, float(min(mean[short].min() if short.any() else mean[0], 1)), not short.any()

    def _values(self, data: Dataset, memory: int) -> tuple[Store, Estimate]:
        """Each step's two values, and the policy's.

        Two halves' estimates differ by twice the error of the whole (McCarthy 1969).
        """
        how, horizon = self._how, self._survey.horizon
        reach = min(horizon, 1 / (1 - how.gamma + 1e-12))
        steps = how.fqe_steps or int(np.clip(40 * reach, 2000, 40_000))
        agent = FQE(gamma=how.gamma, hidden=how.fqe_hidden, policy_memory=memory)
        values, store, starts = self._fitted(agent, data, steps), Store(), np.zeros((2, 2 * SPLITS))
        for batch, unpadded in passes.each_batch(data):
            q, v, each, time = unpadded((*passes.by_values(values, batch), batch.extras[TIME]))
            store.append({"q": q, "v": v})
            starts += np.nansum(each[time == 0], 0, float), np.isfinite(each[time == 0]).sum(0)
        halves = (starts[0] / np.maximum(starts[1], 1)).reshape(2, SPLITS)
        error = math.sqrt(np.mean((halves[0] - halves[1]) ** 2) / 4)
        mean, reach = float(halves.mean()), student_reach(SPLITS) * error
        return store, Estimate(mean, mean - reach, mean + reach)

    def _fitted(self, agent: Agent, data: Dataset, steps: int) -> PurePolicy:
        engine = offline_engine(Engine.of(agent, (NormalizeObs(),), data.spec, 1, steps))
        how = self._how.seed, self._how.device, Interrupts()
        runner = OfflineRunner(engine, data, *how, programs=self._programs)
        runner.start({})
        for _ in runner.chunks_until(steps):
            pass
        return runner.state.policy


def _ending(steps: Trajectory) -> Trajectory:
    return steps._replace(truncated=steps.extras[LAST])
