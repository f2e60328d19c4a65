"""A run's processes, as the driver sees them: placing, asking, and replacing those that die."""

import logging
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import ray
from ray.exceptions import ObjectLostError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from canter.core.errors import CanterError, ProcessError, SettingError
from canter.envs.pool import MOST_FAILURES
from canter.envs.worker import GRACE, STARTUP
from canter.runners.cluster.options import ClusterOptions
from canter.runners.cluster.process import Process, Role
from canter.runners.runner import CHUNK_SECONDS

ROOM_SECONDS = 10.0  # after which a process that has no place is taken to have no room

log = logging.getLogger("canter")


class Lost(Exception):
    """A call gave no answer, because its process has died, or the one that made its input."""


@dataclass(eq=False)
class Member:
    role: str
    index: int
    make: Callable[[int], Callable[[], Role]]  # from its life to what the process calls
    cpus: float
    gpus: float
    patience: float = math.inf  # the seconds that it may be silent in a call
    vital: bool = False  # whether the run ends with it
    on_loss: Callable[[], str] = lambda: ""  # it says what was lost

    life: int = 0
    failures: int = 0  # in a row
    wanted_until: float = 0.0  # when to give up looking for a place for it
    ready: bool = False
    prepared: Any = None  # what its role's `prepare` said
    handle: Any = None
    node: str | None = None
    cores: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.role.capitalize()} {self.index}"


class Call(NamedTuple):
    member: Member
    then: Callable[[Any], None]
    lost: Callable[[], None]
    due: float
    late: Callable[[], None]


def _nothing(*_: Any) -> None:
    pass


class Crew:
    """Answers are handed to their callbacks in `wait`, and nowhere else."""

    def __init__(self, options: ClusterOptions, private: bool) -> None:
        self._options, self._calls = options, dict[Any, Call]()
        self._private = private
        self._variables = {"HOME": os.path.expanduser("~")} if private else {}  # noqa: PTH111
        self._classes: dict[str, Any] = {}
        self.members: list[Member] = []
        self.busy = Counter[str]()  # the seconds of each role
        self.restarts = 0

    def hire(self, member: Member) -> Member:
        self.members.append(member)
        member.wanted_until = time.monotonic() + self._options.start_timeout
        self._spawn(member)
        return member

    def ask(
        self,
        member: Member,
        method: str | None,
        *args: Any,
        then: Callable[..., None] = _nothing,
        lost: Callable[[], None] = _nothing,
        bulky: bool = False,
    ) -> None:
        """Call `then(note)` with the answer, or if `bulky`, `then(note, reference to the load)`."""
        if bulky:
            load, answer = member.handle.call_bulky.remote(method, *args)
        else:
            load, answer = None, member.handle.call.remote(method, *args)

        def answered(reply: Any) -> None:
            self.busy[member.role] += reply.seconds
            if not reply.finished:
                self.ask(member, None, then=then, lost=lost, bulky=bulky)
            else:
                then(reply.note, *[load] * bulky)

        self._expect(answer, member, answered, member.patience, lost)

    def get(self, calls: Iterable[Sequence[Any]]) -> list[Any]:
        """The notes of some (member, method, *args), which run side by side. Raises Lost."""
        asked = [(member, member.handle.call.remote(*rest)) for member, *rest in calls]
        replies = [(member, self._answer(member, answer)) for member, answer in asked]
        for member, reply in replies:
            self.busy[member.role] += reply.seconds
        return [reply.note for _, reply in replies]

    def wait(self, seconds: float = CHUNK_SECONDS) -> None:
        """See to calls that are overdue, and take in the answers that have come, or the next."""
        now, calls = time.monotonic(), self._calls
        overdue = [answer for answer, call in calls.items() if call.due < now]
        for answer in _sorted_out(overdue)[1]:
            if answer in calls:
                calls[answer] = calls[answer]._replace(due=math.inf)
                calls[answer].late()
        for answer in _sorted_out(list(calls))[0] or ray.wait(list(calls), timeout=seconds)[0]:
            if not (call := calls.pop(answer, None)):  # its process was dismissed meanwhile
                continue
            try:
                found = self._answer(call.member, answer)
            except Lost:
                call.lost()
            else:
                call.then(found)

    def close(self) -> None:
        """Simulators get a few seconds to close."""
        with suppress(RayError):
            closing = [m.handle.close.remote() for m in self.members if m.node and not m.vital]
            ray.wait(closing, num_returns=len(closing), timeout=GRACE) if closing else None
            for member in self.members:
                ray.kill(member.handle)

    def _expect(
        self,
        answer: Any,
        member: Member,
        then: Callable[[Any], None],
        seconds: float,
        lost: Callable[[], None] = _nothing,
        late: Callable[[], None] | None = None,
    ) -> None:
        def hung() -> None:
            self._replace(member, f"was silent for {seconds:g} s (step_timeout)")

        self._calls[answer] = Call(member, then, lost, time.monotonic() + seconds, late or hung)

    def _answer(self, member: Member, answer: Any) -> Any:
        try:
            return ray.get(answer)
        except RayTaskError as error:
            if isinstance(error.cause, ObjectLostError):
                raise Lost from None
            if isinstance(fault := error.cause, CanterError):
                fault.args = (f"In {str(member).lower()}: {fault}",)
                raise fault from None
            what = " ".join(f"{type(fault).__name__}: {fault}".split())
            raise ProcessError(f"{member} raised {what}.", error.traceback_str) from None
        except RayError as error:
            log.debug("%s: %s", member, error)
        if member.life and not member.node and time.monotonic() < member.wanted_until:
            self._dismiss(member)  # Ray sent it to a node that it did not yet know to be lost
            self._spawn(member)
        else:
            self._replace(member, "died")
        raise Lost

    def _replace(self, member: Member, what: str) -> None:
        member.ready, member.failures = False, member.failures + 1
        if member.vital:
            raise ProcessError(f"{member} {what}. Go on from the last checkpoint: canter resume")
        if member.failures >= MOST_FAILURES:
            why = f"It failed {member.failures} times in a row, so fix the cause."
            raise ProcessError(f"{member} {what}. {why}")
        self._dismiss(member)
        log.warning("%s %s%s. Replacing it.", member, what, member.on_loss())
        member.life += 1
        member.wanted_until = time.monotonic() + self._options.start_timeout
        self.restarts += 1
        self._spawn(member)

    def _dismiss(self, member: Member) -> None:
        ray.kill(member.handle)
        member.node, member.cores = None, []
        for answer in [answer for answer, call in self._calls.items() if call.member is member]:
            self._calls.pop(answer).lost()

    def _spawn(self, member: Member) -> None:
        """A learner is put beside the driver if it fits there, and all others are spread."""
        here = ray.get_runtime_context().get_node_id()
        near = NodeAffinitySchedulingStrategy(here, soft=True, _spill_on_unavailable=True)
        member.handle = (
            self._class_of(member.role)
            .options(
                num_cpus=member.cpus,
                num_gpus=member.gpus,
                scheduling_strategy=near if member.vital else "SPREAD",
                enable_task_events=False,  # the cluster would keep a record of every call
            )
            .remote()
        )
        placed = member.handle.place.remote()

        def lacks_room() -> None:
            needs = f"{member.cpus:g} CPUs and {member.gpus:g} GPUs"
            has_room = self._private and not member.gpus  # so it is only slow to start
            if member.life and (member.cpus or member.gpus) and not has_room:
                log.warning("The cluster has no room for %s, so %s shares CPUs.", needs, member)
                self._dismiss(member)
                member.cpus = member.gpus = 0
                self._spawn(member)
            elif time.monotonic() < member.wanted_until:
                free = ray.available_resources().get("CPU", 0)
                if (member.cpus > free or member.gpus) and not has_room:
                    log.warning("%s is waiting for room for its %s.", member, needs)
                self._calls[placed] = self._calls[placed]._replace(due=member.wanted_until)
            else:
                raise SettingError(
                    f"The cluster has no room for {str(member).lower()}, which needs {needs}. "
                    "Add nodes, ask for fewer processes, or lower their CPUs and GPUs."
                )

        seconds = min(ROOM_SECONDS, self._options.start_timeout)
        self._expect(placed, member, lambda at: self._begin(member, *at), seconds, late=lacks_room)

    def _begin(self, member: Member, node: str, cores: list[int]) -> None:
        if self._options.pin_cores:
            taken = Counter(core for m in self.members if m.node == node for core in m.cores)
            member.cores = sorted(cores, key=taken.__getitem__)[: max(math.ceil(member.cpus), 1)]
        member.node = node
        variables = self._variables | ({} if member.gpus else {"JAX_PLATFORMS": "cpu"})
        path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
        role = portable(member.make(member.life))

        def prepared(reply: Any) -> None:
            member.ready, member.prepared = True, reply.note

        def built(_: Any) -> None:
            self._expect(member.handle.call.remote("prepare"), member, prepared, math.inf)

        answer = member.handle.become.remote(role, path, variables, member.cores)
        self._expect(answer, member, built, member.patience + STARTUP)

    def _class_of(self, role: str) -> Any:
        """Its name shows in `ps` and in Ray's own tools."""
        if role not in self._classes:
            self._classes[role] = ray.remote(type(f"canter_{role}", (Process,), {}))
        return self._classes[role]


def _sorted_out(answers: list[Any]) -> tuple[list[Any], list[Any]]:
    """Those that have come, and the rest."""
    return ray.wait(answers, num_returns=len(answers), timeout=0) if answers else ([], [])


def portable(role: Callable[[], Role]) -> bytes:
    try:
        return cloudpickle.dumps(role)
    except Exception as error:
        raise SettingError(
            f"This run's code cannot be sent to another process ({error}). Open files and "
            "connections inside the function that makes the environment."
        ) from None
