"""Trials, drawn and pruned by Optuna. All that it knows is rebuilt from their records."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from canter.config import Plan
from canter.core.errors import Diverged, SettingError
from canter.core.extras import require
from canter.core.seeds import derive_seed
from canter.tuning.bench import Bench
from canter.tuning.spaces import Dimension, in_shape

CHECKS = 5  # evaluations of each seed, unless `eval_every` says otherwise
FIRST_TRIALS = 5  # that run to their end, to give the others a median to be pruned by
Record = dict[str, Any]  # its state is finished, pruned, diverged or refused


class Trials:
    def __init__(
        self,
        plan: Plan,
        dimensions: Mapping[str, Dimension],
        seeds: Sequence[int],
        prune: bool,
        records: Sequence[Record],
    ) -> None:
        self._optuna = optuna = require("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._plan, self._dimensions, self._seeds = plan.with_evaluation(), dimensions, seeds
        every = plan.options.eval_every
        checks = -(-plan.options.steps // every) if every else CHECKS
        self._shares = [check / checks for check in range(1, checks + 1)]
        self._distributions = {name: one.distribution() for name, one in dimensions.items()}
        median = optuna.pruners.MedianPruner(FIRST_TRIALS, n_warmup_steps=1)
        self._study = optuna.create_study(
            direction="minimize" if plan.options.minimize else "maximize",
            pruner=median if prune else optuna.pruners.NopPruner(),
        )
        for record in records:
            past = optuna.trial.create_trial(
                state=self._state(record),
                value=record["scores"][-1] if record["scores"] else None,
                params=record["draws"],
                distributions=self._distributions,
                intermediate_values=dict(enumerate(record["scores"])),
            )
            self._study.add_trial(past)

    def settings(self, record: Record) -> dict[str, Any]:
        values = {name: self._dimensions[name].value(x) for name, x in record["draws"].items()}
        return in_shape(self._plan, values)

    def try_out(self, bench: Bench) -> None:
        """Score an untrained policy, so that a mistake which all trials share is raised as one."""
        needed = {
            n: x.values[0] for n, x in self._dimensions.items() if n.startswith("env_kwargs.")
        }
        list(bench.scores(self._plan.changed(needed), self._seeds[0], [0], "search"))

    def run(self, number: int, bench: Bench) -> Record:
        """Seeds train in turn. Each score is the mean over them so far, each at its latest."""
        # A sampler for each trial, so that a resumed search draws what an unbroken one would.
        seed = derive_seed(self._plan.options.seed, "trial", number)
        self._study.sampler = self._optuna.samplers.TPESampler(seed=seed)
        trial = self._study.ask(self._distributions)
        record: Record = {"trial": number, "state": "finished", "draws": trial.params, "scores": []}
        try:
            self._train(trial, record, bench)
        except Diverged:
            record["state"] = "diverged"
        except SettingError as error:  # settings that each make sense, but not together
            record |= {"state": "refused", "error": str(error)}
        score = record["scores"][-1] if record["state"] == "finished" else None
        self._study.tell(trial, score, self._state(record))
        return record

    def _train(self, trial: Any, record: Record, bench: Bench) -> None:
        plan, latest, scores = self._plan.changed(self.settings(record)), {}, record["scores"]
        for seed in self._seeds:
            for score in bench.scores(plan, seed, self._shares, "search"):
                latest[seed] = score
                scores.append(statistics.fmean(latest.values()))
                trial.report(scores[-1], len(scores) - 1)
                if len(scores) < len(self._seeds) * len(self._shares) and trial.should_prune():
                    record["state"] = "pruned"
                    return

    def _state(self, record: Record) -> Any:
        states = self._optuna.trial.TrialState
        return states.COMPLETE if record["state"] == "finished" else states.PRUNED
