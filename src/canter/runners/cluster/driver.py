"""The runner's side of a run on Ray, as far as all layouts share it."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import gymnasium
import jax
import numpy as np
import ray

from canter.core.errors import SettingError
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy, policy_shapes
from canter.core.seeds import derive_seed
from canter.envs.options import EnvOptions
from canter.envs.pool import HEALTHY_STEPS
from canter.envs.worker import GRACE
from canter.runners.backlog import Scores
from canter.runners.cluster.actor import Actor, Played
from canter.runners.cluster.connection import LOCAL, connected
from canter.runners.cluster.crew import Crew, Member
from canter.runners.cluster.learner import Learner, Learners
from canter.runners.cluster.meter import Meter, in_words
from canter.runners.cluster.process import Role
from canter.runners.cluster.task import Task, shapes_of
from canter.runners.engine import Engine, State
from canter.runners.runner import Arrays, Runner, device_for

COUNTS = "restarts", "lost_steps", "dropped_steps"  # over all of a run's sittings


class Driver(Runner):
    """It holds no state and computes nothing. It passes references between processes.

    `engine` has the lanes of all actors. `options` are both `EnvOptions` and `ClusterOptions`.
    """

    name = "ray"
    actor_role: ClassVar[type[Actor]] = Actor
    learner_role: ClassVar[type[Learner]]
    takes: ClassVar[set[str]] = set()  # of the settings that only some layouts have
    task: Task
    learning: Engine  # of one learner
    weights: Any  # a reference to the newest that actors need
    _sound = True

    def __init__(
        self, engine: Engine, env: Any, options: Any, env_seed: int, interrupts: Interrupts
    ) -> None:
        self.engine, self.options = engine, options
        self._env_seed, self._interrupts = env_seed, interrupts
        for name in ("learners", "shards", "max_lag", "actors_per_update", "queue_size"):
            if name not in self.takes and getattr(options, name) != getattr(type(options), name):
                kind = type(engine.agent).__name__
                raise SettingError(f"On Ray, {kind} has no use for {name}. Leave it out.")
        lanes, workers = engine.lanes // options.actors, options.workers
        making = {name: getattr(options, name) for name in EnvOptions.hints()}
        making |= {"num_envs": lanes, "workers": workers and max(workers // options.actors, 1)}
        known = gymnasium.registry.get(env) if isinstance(env, str) else None
        how = options.actors, env, EnvOptions(**making), options.seed, known
        self.task = Task(self._actors_engine(replace(engine, lanes=lanes, names={})), *how)
        self.learning = self._learners_engine()
        self.device, self._gpus = jax.devices("cpu")[0], self._learner_gpus()
        self._policy = jax.tree.structure(policy_shapes(engine.agent, engine.addons, engine.spec))
        self.scores, self.counts, self._stack = Scores(0), Counter[str](), ExitStack()
        self.idle: list[Member] = []  # actors, the longest idle first
        self._healthy, self._others = Counter[int](), list[Member]()

    @property
    def platform(self) -> str:
        return "gpu" if self._gpus else "cpu"

    @property
    def stride(self) -> int:
        return self.task.engine.steps_per_iteration

    def __str__(self) -> str:
        sizes = Counter(member.role for member in self.crew.members)
        roles = ", ".join(f"{n} {role}{'s' * (n > 1)}" for role, n in sizes.items())
        return f"ray runner ({roles}; {self.engine.lanes} environments)"

    @property
    def state(self) -> State:
        arrays = self.learners.first("arrays")
        return jax.tree.unflatten(jax.tree.structure(shapes_of(self.learning)), arrays.values())

    @state.setter
    def state(self, state: State) -> None:
        self.learners.each("hold", [*map(np.asarray, jax.tree.leaves(state))])
        self.weights = None

    def enlist(self, role: str, count: int, make: Callable[[], Role]) -> list[Member]:
        """Before the launch: further processes, each with an actor's CPUs and GPUs."""
        needs = self.options.actor_cpus, self.options.actor_gpus
        members = [Member(role, index, lambda _: make, *needs) for index in range(count)]
        self._others += members
        return members

    def launch(self) -> None:
        """Start every process, and wait until all have compiled. Ctrl-C may break in."""
        options, members = self.options, self._members() + self._others
        with self._interrupts:
            cpus = math.ceil(sum(member.cpus for member in members))
            private = self._stack.enter_context(connected(options.address, cpus))
            gpus, found = sum(m.gpus for m in members), ray.cluster_resources().get("GPU", 0)
            if private and gpus > found:
                raise SettingError(
                    f"This run asks for {gpus:g} GPUs, and the machine has {found:g}. Lower "
                    "learner_gpus or actor_gpus; a fraction such as 0.5 shares one."
                )
            self.crew = Crew(options, private)
            self._stack.callback(self.crew.close)
            for member in members:
                self.crew.hire(member)
        self.learners = Learners(self.crew, self.role("learner"))
        self.actors, self.weights = self.role("actor"), None
        self.idle = list(self.actors)
        self.until(lambda: all(member.ready for member in members), self.crew.wait)
        self.meter = Meter()

    def close(self) -> None:
        with self._interrupts:
            self._stack.close()

    def role(self, name: str) -> list[Member]:
        return [member for member in self.crew.members if member.role == name]

    def until(self, done: Callable[[], Any], turn: Callable[[], None]) -> None:
        """Ctrl-C comes between turns, since a call that is half made would block its process."""
        while not done():
            with self._interrupts:
                turn()

    def start(self, weights: Arrays) -> None:
        self.learners.each("start", dict(weights))

    def restore(self, members: Sequence[Arrays], iteration: int) -> None:
        arrays = members[0]
        self.learners.each("restore", {n: x for n, x in arrays.items() if n.startswith("state.")})
        self.scores.restore(arrays)
        self.counts.update({name: int(arrays[name]) for name in COUNTS})
        self.iteration = iteration

    def advance(self, iterations: int) -> None:
        self.end = self.iteration + iterations
        self._publish()
        self.until(self._has_arrived, self._turn)

    def metrics(self) -> list[dict[str, float]]:
        self.learners.require_agreement()
        each = self.learners.each("metrics")
        means = {name: float(np.mean([found[name] for found in each])) for name in each[0]}
        counts = {name: n for name, n in self._counts().items() if n or name == "restarts"}
        return [self.scores.metrics() | means | counts | self._read("log") | self.meter.greatest()]

    def recent_return(self) -> float | None:
        return self.scores.metrics().get("return_mean")

    def standing(self) -> str:
        return ", ".join([super().standing(), *in_words(self._read("progress"))])

    def arrays(self, member: int) -> dict[str, Any]:
        counts = {name: np.array(n) for name, n in self._counts().items()}
        return self.learners.first("arrays") | self.scores.arrays() | counts

    def policy(self, member: int) -> Policy:
        with self._interrupts:
            pure = jax.tree.unflatten(self._policy, self.learners.first("policy"))
        return Policy(pure, self.engine.spec, self.options.seed)

    @property
    def intact(self) -> bool:
        return self._sound and all(member.ready for member in self.learners.members)

    @intact.setter
    def intact(self, sound: bool) -> None:
        self._sound = sound

    def set_playing(self, actor: Member, then: Callable[[Any], None], *call: Any) -> None:
        """Ask an idle actor for a rollout under the newest weights, or make another `call`."""
        engine = self.task.engine

        def played(report: Played, parcel: Any) -> None:
            self.idle.append(actor)
            self.scores.extend(*report.episodes)
            self.counts["restarts"] += report.restarts
            self.meter.totals["actor"] += report.rollouts * engine.steps_per_iteration
            self._healthy[actor.index] += report.rollouts * engine.schedule.rollout
            if report.episodes[0] or self._healthy[actor.index] >= HEALTHY_STEPS:
                actor.failures = 0
            then((report, parcel))

        def lost() -> None:
            self.idle.append(actor)
            self.counts["lost_steps"] += engine.steps_per_iteration

        self.idle.remove(actor)
        call = call or ("collect", self.weights, self.steps // engine.steps_per_iteration)
        self.crew.ask(actor, *call, then=played, lost=lost, bulky=True)

    @abstractmethod
    def _learners_engine(self) -> Engine: ...

    @abstractmethod
    def _turn(self) -> None:
        """Hand out what work there is, and take in an answer."""

    def _has_arrived(self) -> bool:
        return self.iteration >= self.end

    def _actors_engine(self, engine: Engine) -> Engine:
        return engine

    def _publish(self) -> None:
        """Have the first weights ready for actors."""
        if self.weights is None:
            with self._interrupts:
                wanted, head = self.actors[0].prepared, self.learners.members[0]
                self.crew.ask(head, "publish", wanted, then=self._published, bulky=True)
            self.until(lambda: self.weights, self.crew.wait)

    def _published(self, _: Any, weights: Any) -> None:
        self.weights = weights

    def _members(self) -> list[Member]:
        options, task = self.options, self.task
        learner = partial(self.learner_role, task, self.learning, options.learners)
        playing = options.actor_cpus, options.actor_gpus
        patience = options.step_timeout * (task.engine.lanes + 1) + GRACE

        def actor(index: int, life: int) -> Callable[[], Role]:
            seed = derive_seed(self._env_seed, "actor", index, life)
            return partial(self.actor_role, task, index, seed)

        def without(index: int) -> str:
            self._healthy[index] = 0
            return f", with its {task.engine.lanes} unfinished episodes"

        learning = options.learner_cpus, self._gpus
        return [
            *(
                Member("learner", i, lambda _: learner, *learning, vital=True)
                for i in range(options.learners)
            ),
            *(
                Member(
                    "actor", i, partial(actor, i), *playing, patience, on_loss=partial(without, i)
                )
                for i in range(options.actors)
            ),
        ]

    def _learner_gpus(self) -> float:
        """On the user's cluster, this machine says nothing of the learners' own."""
        options = self.options
        if options.learner_gpus is not None:
            return options.learner_gpus
        if options.address not in (None, LOCAL):
            return float(options.device.lower().startswith("gpu"))
        if device_for(self.learning, options.device).platform == "cpu":
            return 0.0
        return 1 / math.ceil(options.learners / len(jax.devices()))

    def _counts(self) -> dict[str, int]:
        counts = self.counts + Counter(restarts=self.crew.restarts)
        return {name: counts[name] for name in COUNTS}

    def _read(self, reader: str) -> dict[str, float]:
        sizes = Counter(member.role for member in self.crew.members)
        return self.meter.read(reader, self.crew.busy, sizes)
