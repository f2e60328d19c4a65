"""Judging policies by one log."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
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
from canter.judging.estimators import FEW, NAMES, NEVER, Steps, Weighed, weigh
from canter.judging.fqe import FQE, SPLITS, Scale
from canter.judging.logger import Logger
from canter.judging.survey import Survey
from canter.judging.valuation import TITLES, Valuation, doubts_of
from canter.logs.fitting import widened
from canter.logs.log import Log
from canter.replay.dataset import LAST, OPEN, TIME, Dataset
from canter.replay.store import Store
from canter.runners.engine import Engine
from canter.runners.offline import OfflineRunner, offline_engine

LOGGER_STEPS, FQE_STEPS = (1000, 10_000), (2000, 40_000)  # the least and the most
LONGEST_SUM = 16
CLEAR_GAIN = 0.01  # in a step's log-likelihood
LEAST_COVERAGE = 0.8
NO_DENSITY = (
    "Importance sampling cannot tell: no logged action is exactly a greedy continuous one. It can "
    "judge sampled actions."
)
UNCOVERED = (
    "The log cannot tell: only about {:.0%} of the policy's episodes would keep to actions that it "
    "has tried. Record a log that explores more, or that is nearer to this policy."
)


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
        self._logged, self._facts = log.has_probabilities, log.facts
        if not self._logged:
            self._notes.append(
                "The log has no action_prob, so the logging policy was fitted to it. The "
                "intervals leave out the error of that fit."
            )
        if not (log.counts["terminated"] or log.counts["truncated"]):
            self._notes.append("No episode has a flag at its end, so each ends with its last row.")
            source = self._all.source
            self._all = replace(self._all, source=lambda *span: _ending(source(*span)))
        self._survey = survey = Survey(self._chosen(self._all), how.gamma)
        if survey.unfinished:
            self._notes.append(
                f"Unfinished episodes: {survey.unfinished:,}. In importance sampling, those "
                "that outlast them stand in for them."
            )

    def __call__(self, policy: Policy) -> Valuation:
        how, survey, actions = self._how, self._survey, self._all.spec.actions
        tabulated = math.prod(actions.sizes) <= MOST_ACTIONS
        data = self._with_intents(policy, tabulated)
        ratios = self._ratios(data)
        weighed = self._weighed(ratios)
        reasons, notes = doubts_of(weighed)
        if how.deterministic and actions.dimensions:
            reasons, notes = dict.fromkeys(NAMES, NO_DENSITY), []
        coverage = hoped = None if "wis" in reasons else math.exp(min(weighed.log_mean_weight, 0))
        found: dict[str, Estimate] = {}
        can_fit = tabulated and survey.episodes + survey.unfinished >= FEW
        if can_fit and coverage is None:
            coverage, hoped = self._coverage(data)
        if not can_fit:
            needs = f"{FEW} episodes or more" if tabulated else f"at most {MOST_ACTIONS} choices"
            reasons = dict.fromkeys(["dm", "dr"], f"Fitted Q evaluation needs {needs}.") | reasons
        elif "wis" in reasons and hoped is not None and hoped < LEAST_COVERAGE:
            reasons |= dict.fromkeys(TITLES, UNCOVERED.format(coverage))
        else:
            guesses, found["dm"] = self._values(data, survey.scale)
            weighed = weighed if "dr" in reasons else self._weighed(ratios, guesses)
        found |= weighed.estimates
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
            self._facts,
            notes + self._notes,
        )

    @cached_property
    def _logger(self) -> PurePolicy:
        """The last stage of its fit, unless an earlier one clearly predicts new episodes better.

        A small log is soon learned by heart, and every logged action would then seem certain.
        """
        (taught, held_out), agent = self._all.split(0.1), Logger()
        steps = int(np.clip(30 * taught.rows / agent.batch_size, *LOGGER_STEPS))
        *earlier, best = self._stages(agent, taught, [steps >> n for n in reversed(range(7))])
        sample = held_out.sample(passes.rows_at_once(held_out))
        for stage in reversed(earlier) if len(sample.first) else ():
            new, old = (np.mean(passes.by_logger(one, sample)) for one in (stage, best))
            best = stage if new > old + CLEAR_GAIN else best
        return best

    def _chosen(self, data: Dataset) -> Dataset:
        return data.split(self._held_out)[1] if self._held_out else data

    def _with_intents(self, policy: Policy, tabulated: bool) -> Dataset:
        """Every step, with the policy's log-likelihood of it, and its intent `now` and `next`."""
        store, pure, like = Store(), jax.tree.map(np.asarray, policy.pure), {}
        found = passes.intents(pure, policy.spec, self._all, self._how.deterministic, tabulated)
        for parts in found:
            store.append(named(like := dict(zip(("policy", "now", "next"), parts, strict=True))))
        return self._all.with_extras(lambda *span: filled(like, store.read(*span)))

    def _ratios(self, data: Dataset) -> Store:
        store = Store()
        for steps, unpadded in passes.each_batch(self._chosen(data)):
            theirs = (
                steps.extras["log_prob"] if self._logged else passes.by_logger(self._logger, steps)
            )
            ours, theirs = unpadded((steps.extras["policy"], theirs))
            store.append({"log_ratio": ours - np.maximum(theirs, NEVER, dtype=float)})
        return store

    def _weighed(self, ratios: Store, guesses: Store | None = None) -> Weighed:
        def more(start: int, stop: int) -> dict[str, np.ndarray]:
            return ratios.read(start, stop) | (guesses.read(start, stop) if guesses else {})

        def episodes() -> Iterator[Steps]:
            for rows in self._survey.whole_episodes(more):
                q, v = (rows.get(name, 0 * rows["reward"]) for name in "qv")
                yield Steps(rows[TIME], rows["reward"], rows["log_ratio"], rows["share"], q, v)

        return weigh(episodes, self._survey.horizon, self._how.gamma)

    def _coverage(self, data: Dataset) -> tuple[float, float]:
        """The chance that an episode of the policy's keeps to actions which the log has tried,
        and the upper end of its interval.

        Sound weights average that. Without them, it is one less the value of a task that pays 1,
        and ends, at the first state where the policy would do something new.
        """
        store, starts, leaves = Store(), np.zeros(2), 0
        for number, (steps, unpadded) in enumerate(passes.each_batch(data)):
            found = passes.untried(self._logger, steps, number), steps.extras[TIME] == 0
            (now, after), first = unpadded(found)
            store.append({"after": after})
            starts += first.sum(), (first & ~now).sum()
            leaves += after.sum()

        def source(start: int, stop: int) -> Trajectory:
            steps, after = data.source(start, stop), store.read(start, stop)["after"]
            new = after & ~(steps.terminated | steps.truncated | steps.extras[OPEN])
            return steps._replace(reward=np.float32(new), terminated=steps.terminated | new)

        share = starts[1] / starts[0]
        if share < LEAST_COVERAGE or not leaves:
            return float(share), float(share)
        scale = Scale(*np.array([self._survey.horizon, 1, 0, 1], np.float32))
        _, chance = self._values(replace(data, source=source), scale)
        likely, most = (share * np.clip([1 - chance.mean, 1 - chance.low], 0, 1)).tolist()
        return likely, most

    def _values(self, data: Dataset, scale: Scale) -> tuple[Store, Estimate]:
        """Each step's two values, and the policy's.

        Two halves' estimates differ by twice the error of the whole (McCarthy 1969).
        """

        def scales(start: int, stop: int) -> dict[str, Any]:
            return {"scale": jax.tree.map(lambda x: np.full(stop - start, x), scale)}

        how, data = self._how, self._chosen(data.with_extras(scales))
        reach = min(self._survey.horizon, 1 / (1 - how.gamma + 1e-12))
        certain = how.deterministic and not data.spec.actions.dimensions
        agent = FQE(
            gamma=how.gamma,
            hidden=how.fqe_hidden,
            n_step=min(LONGEST_SUM, self._survey.horizon) if certain else 1,
            policy_memory=data.source(0, 1).extras["now"].memory.shape[-1],
        )
        enough = max((20 if certain else 40) * reach, 4 * data.rows / agent.batch_size)
        steps = how.fqe_steps or int(np.clip(enough, *FQE_STEPS))
        (values,) = self._stages(agent, data, [steps])
        store, starts = Store(), np.zeros((2, 2 * SPLITS))
        for batch, unpadded in passes.each_batch(data):
            q, v, each, time = unpadded((*passes.by_values(values, batch), batch.extras[TIME]))
            store.append({"q": q, "v": v})
            starts += np.nansum(each[time == 0], 0, float), np.isfinite(each[time == 0]).sum(0)
        halves = (starts[0] / np.maximum(starts[1], 1)).reshape(2, SPLITS)
        error = math.sqrt(np.mean((halves[0] - halves[1]) ** 2) / 4)
        mean, margin = float(halves.mean()), student_reach(SPLITS) * error
        return store, Estimate(mean, mean - margin, mean + margin)

    def _stages(self, agent: Agent, data: Dataset, marks: list[int]) -> Iterator[PurePolicy]:
        """A model after each of these numbers of updates."""
        engine = offline_engine(Engine.of(agent, (NormalizeObs(),), data.spec, 1, marks[-1]))
        how = self._how.seed, self._how.device, Interrupts()
        runner = OfflineRunner(engine, data, *how, programs=self._programs)
        runner.start({})
        for mark in marks:
            for _ in runner.chunks_until(mark):
                pass
            yield jax.tree.map(np.array, runner.state.policy)


def _ending(steps: Trajectory) -> Trajectory:
    return steps._replace(truncated=steps.extras[LAST])
