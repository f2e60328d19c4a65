"""Evaluation in processes of its own, while a run on Ray goes on. They send back only scores."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from canter.analysis.scores import Score
from canter.core.policy import Policy, policy_shapes
from canter.runners.cluster.crew import Member
from canter.runners.cluster.driver import Driver
from canter.runners.cluster.process import Role
from canter.runners.cluster.task import Task

Scoring = Callable[[], AbstractContextManager[Callable[[Policy], Score]]]


class Examiner(Role):
    def __init__(self, task: Task, scoring: Scoring) -> None:
        super().__init__()
        task.register()
        engine, self._spec, self._score = (
            task.engine,
            task.engine.spec,
            self.enter_context(scoring()),
        )
        self._structure = jax.tree.structure(
            policy_shapes(engine.agent, engine.addons, engine.spec)
        )

    def score(self, leaves: list[np.ndarray]) -> Score:
        return self._score(Policy(jax.tree.unflatten(self._structure, leaves), self._spec))


@dataclass(eq=False)
class Exam:
    policy: Policy
    row: dict[str, float]  # of the step that the policy is from
    score: Score | None = None
    taken: bool = False


class Examiners:
    """Each takes a whole evaluation, so a score is the one that the driver would have found."""

    def __init__(self, runner: Driver, scoring: Scoring) -> None:
        self._runner, self._exams, self._busy = runner, list[Exam](), set[Member]()
        role = partial(Examiner, runner.task, scoring)
        self._members = runner.enlist("evaluator", runner.options.eval_workers or 1, role)

    def submit(self, policy: Policy, row: dict[str, float]) -> None:
        self._exams.append(Exam(policy, row))

    def finished(self, everything: bool) -> list[Exam]:
        """In order. It waits for `everything`, or else until only a few are under way."""
        most = 0 if everything else 2 * len(self._members)

        def turn() -> None:
            self._hand_out()
            self._runner.crew.wait()

        self._runner.until(lambda: sum(exam.score is None for exam in self._exams) <= most, turn)
        self._runner.until(lambda: not self._waiting(), self._hand_out)
        count = next((i for i, e in enumerate(self._exams) if e.score is None), len(self._exams))
        done, self._exams = self._exams[:count], self._exams[count:]
        return done

    def _waiting(self) -> list[tuple[Member, Exam]]:
        free = [member for member in self._members if member.ready and member not in self._busy]
        return list(zip(free, [exam for exam in self._exams if not exam.taken], strict=False))

    def _hand_out(self) -> None:
        for member, exam in self._waiting():
            self._busy.add(member)
            exam.taken, settle = True, partial(self._settle, member, exam)
            leaves = [*map(np.asarray, jax.tree.leaves(exam.policy.pure))]
            self._runner.crew.ask(member, "score", leaves, then=settle, lost=settle)

    def _settle(self, member: Member, exam: Exam, score: Any = None) -> None:
        self._busy.remove(member)
        exam.score, exam.taken = score, score is not None
        if score is not None:
            member.failures = 0
            self._runner.meter.totals["evaluator"] += len(score.returns)
            self._hand_out()
