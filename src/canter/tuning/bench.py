"""Training that writes nothing, and keeps its environments and programs for the next run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from canter.analysis.evaluation import scoring
from canter.config import Plan
from canter.core.env import HostEnv
from canter.core.errors import SettingError, diverged
from canter.core.interrupts import Interrupts
from canter.core.seeds import derive_seed
from canter.envs.options import EnvOptions
from canter.envs.sources import opened
from canter.logs.log import Log
from canter.run import is_finite, starting_weights
from canter.runners.priming import absorb
from canter.wiring import apart, engine_for, log_of, runner_for


class Bench(ExitStack):
    """`programs` holds one compiled program for each shape of run on a JAX environment."""

    def __init__(self, interrupts: Interrupts) -> None:
        super().__init__()
        self._interrupts, self._has_simulators = interrupts, False
        self._open: dict[str, Any] = {}
        self._log: Log | None = None
        self.programs: dict[Any, Any] = {}

    def scores(
        self, plan: Plan, seed: int, shares: Sequence[float], purpose: str
    ) -> Iterator[float]:
        """Train one seed, and at these shares of its steps score it on that purpose's episodes."""
        if plan.options.actors:
            raise SettingError("A search's trials run in one process. Leave out actors.")
        options, (env, score) = plan.options, self._environments(plan, purpose)
        self._log = log = self._log or log_of(plan)
        engine, env_seed = engine_for(plan, env, log), derive_seed(seed, "env", 0)
        data = log.dataset(engine.spec) if log else None
        how = [seed], env_seed, self._interrupts, self.programs
        runner = runner_for(plan, engine, env, data, *how)
        runner.start(starting_weights(plan, engine.spec))
        if data and not plan.is_offline:
            absorb(runner, data.transitions())
        for share in shares:
            for _ in runner.chunks_until(round(options.steps * share)):
                pass
            if not is_finite(policy := runner.policy(0)):
                raise diverged(runner.steps)
            yield score(policy).metrics()[options.monitored]

    def _environments(self, plan: Plan, purpose: str) -> tuple[Any, Any]:
        options = plan.options
        key = repr([getattr(options, name) for name in EnvOptions.hints()])
        if self._has_simulators and key + purpose not in self._open:  # never two sets at once
            self.close()
            self._open.clear()
        if key not in self._open:
            self._open[key] = self.enter_context(
                opened(plan.env, options, plan.agent.usual_envs, 0)
            )
            self._has_simulators = isinstance(self._open[key], HostEnv)
        if key + purpose not in self._open:
            making, seed = (
                apart(plan, self._open[key], "Tuning"),
                derive_seed(options.seed, purpose),
            )
            episodes, measures = options.eval_episodes, options.all_measures
            assert episodes is not None
            self._open[key + purpose] = self.enter_context(
                scoring(plan.env, making, episodes, seed, None, options.device, measures)
            )
        return self._open[key], self._open[key + purpose]
