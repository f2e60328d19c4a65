"""The role that holds a run's state, and the driver's handle on one or several of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import io_callback
from jax.flatten_util import ravel_pytree

from canter.core.device import Program
from canter.core.errors import SettingError
from canter.core.trees import filled, named
from canter.ops.pooling import Peers, among
from canter.runners.cluster.crew import Crew, Lost, Member
from canter.runners.cluster.process import Bulky, Role
from canter.runners.cluster.task import Task, own_device, shapes_of
from canter.runners.engine import Engine, State, Tally, seed_table
from canter.runners.runner import Arrays, require_fit, require_room, size_in_bytes

Change = Callable[..., tuple[State, Tally, Any]]
"""From a state, a tally, seeds and further arguments, to the new ones and a result."""


class Learner(Role):
    """Its `engine` has the lanes of one update. Add-ons keep their carries for all lanes."""

    wanted: Sequence[int] = ()
    _leaves: list[Any]

    def __init__(self, task: Task, engine: Engine, learners: int) -> None:
        super().__init__()
        self.task, self.engine, self.device = task, engine, own_device()
        self._learners, self._seeds = learners, seed_table(task.seed)
        self._everyone = replace(engine, lanes=task.actors * task.engine.lanes)
        self._tally = engine.empty_tally()
        self._thread = ThreadPoolExecutor(1)
        self._inbox, self._outbox = SimpleQueue[Any](), SimpleQueue[Any]()

    def prepare(self) -> None:
        self._first = self._trace_init({})
        self.shapes, self._structure = self._first.shapes, jax.tree.structure(self._first.shapes)
        require_room(self.engine, self.shapes, self.device)
        self._make = self._first.compile(optimise=size_in_bytes(self.shapes) > 2**24)
        self.compile()

    def compile(self) -> None:
        """Make the programs of a layout, with `program`."""

    def program(self, change: Change, *args: Any, pooling: bool = False) -> Callable[..., Any]:
        """`change`, compiled, as a function of its further arguments that gives its result."""
        peers = Peers(self._learners, self._mean) if pooling and self._learners > 1 else Peers()

        def run(leaves: Any, tally: Tally, seeds: Array, *args: Any) -> Any:
            with among(peers):
                state = jax.tree.unflatten(self._structure, leaves)
                state, tally, result = change(state, tally, seeds, *args)
            return jax.tree.leaves(state), tally, result

        args = jax.tree.leaves(self.shapes), self._tally, self._seeds, *args
        traced = Program(run, self.device, *args, donate=0)
        compiled = traced.calling_back(*args) if peers.learners > 1 else traced.compile().result()

        def call(*args: Any) -> Any:
            self._leaves, self._tally, result = jax.block_until_ready(
                compiled(self._leaves, self._tally, self._seeds, *args)
            )
            return result

        return call

    def lanes_of(self, actors: Sequence[int]) -> np.ndarray:
        each = self.task.engine.lanes
        return (np.array(actors)[:, None] * each + np.arange(each)).ravel().astype(np.int32)

    def on_lanes(self, state: State, lanes: Array, work: Callable[[State], Any]) -> Any:
        """`work`, which gives a state and more, with the carries of these lanes alone."""
        few = shapes_of(replace(self.engine, lanes=len(lanes))).carries
        part = jax.tree.map(lambda x, y: x if x.shape == y.shape else x[lanes], state.carries, few)
        new, *rest = work(state._replace(carries=part))
        carries = jax.tree.map(
            lambda x, y: y if x.shape == y.shape else x.at[lanes].set(y), state.carries, new.carries
        )
        return new._replace(carries=carries), *rest

    def start(self, weights: Arrays) -> None:
        make = self._trace_init(weights).compile(optimise=False) if weights else self._make
        self._leaves = jax.tree.leaves(make.result()(self._seeds, weights))

    def restore(self, arrays: Arrays) -> None:
        require_fit(named({"state": self.shapes}), arrays)
        self.hold(jax.tree.leaves(filled({"state": self.shapes}, arrays)))

    def hold(self, leaves: list[Any]) -> None:
        self._leaves = jax.device_put([*map(np.array, leaves)], self.device)

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(zip(named({"state": self.shapes}), map(np.array, self._leaves), strict=True))

    def policy(self) -> list[np.ndarray]:
        return [*map(np.array, self._leaves[: len(jax.tree.leaves(self.shapes.policy))])]

    def metrics(self) -> dict[str, float]:
        tally, self._tally = self._tally, self.engine.empty_tally()
        return self.engine.read(tally)

    def publish(self, wanted: Sequence[int] | None = None, note: Any = None) -> Bulky:
        """The leaves that actors want."""
        self.wanted = self.wanted if wanted is None else wanted
        return Bulky([np.array(self._leaves[place]) for place in self.wanted], note)

    def take(self, method: str, *args: Any) -> None:
        """With several learners, none begins until all have their arguments."""
        self._job = getattr(self, method), *args

    def exchange(self, mean: np.ndarray | None) -> np.ndarray | None:
        """Go on, given the last mean, to its next part of one. That is None at the end."""
        if mean is None:
            self._working = self._thread.submit(*self._job)
            self._working.add_done_callback(lambda _: self._outbox.put(None))
        else:
            self._inbox.put(mean)
        return self._outbox.get()

    def outcome(self) -> Any:
        return self._working.result()

    def _mean(self, tree: Any) -> Any:
        def swap(part: Any) -> np.ndarray:
            self._outbox.put(np.asarray(part))
            return self._inbox.get()

        flat, unravel = ravel_pytree(tree)
        shape = jax.ShapeDtypeStruct(flat.shape, flat.dtype)
        return unravel(io_callback(swap, shape, flat, ordered=True))

    def _trace_init(self, weights: Arrays) -> Program:
        def init(seeds: Array, weights: Arrays) -> State:
            carries = self._everyone.first_carries(seeds)
            return self.engine.init(seeds, weights)._replace(carries=carries)

        return Program(init, self.device, self._seeds, weights)


class Learners:
    """They start from the same weights and take the same steps, so the first speaks for all."""

    def __init__(self, crew: Crew, members: list[Member]) -> None:
        self._crew, self.members = crew, members

    def first(self, method: str, *args: Any) -> Any:
        return self._crew.get([(self.members[0], method, *args)])[0]

    def each(self, method: str, *args: Any) -> list[Any]:
        return self._crew.get((member, method, *args) for member in self.members)

    def work(
        self,
        method: str,
        each: Sequence[Sequence[Any]],
        then: Callable[[list[Any], Any], None],
        lost: Callable[[], None],
    ) -> None:
        """Give each its arguments. `then` gets every note, and the first learner's load."""
        crew, (head, *others) = self._crew, self.members
        if not others:
            how: Any = {"then": lambda note, load: then([note], load), "lost": lost, "bulky": True}
            return crew.ask(head, method, *each[0], **how)
        try:
            crew.get((m, "take", method, *args) for m, args in zip(self.members, each, strict=True))
        except Lost:
            return lost()
        parts = self.each("exchange", None)
        while all(part is not None for part in parts):
            parts = self.each("exchange", np.mean(parts, axis=0))
        ended = [m for m, part in zip(self.members, parts, strict=True) if part is None]
        notes = crew.get((member, "outcome") for member in ended)  # any fault is raised here
        if len(ended) < len(parts):
            raise _disagreement()
        crew.ask(head, "publish", then=lambda _, load: then(notes, load), bulky=True)

    def require_agreement(self) -> None:
        if self.members[1:]:
            (policy, *others), close = self.each("policy"), {"rtol": 1e-3, "atol": 1e-5}
            for other in others:
                pairs = zip(policy, other, strict=True)
                if not all(np.allclose(a, b, equal_nan=True, **close) for a, b in pairs):
                    raise _disagreement()


def _disagreement() -> SettingError:
    return SettingError(
        "The learners' policies have come apart: this method or an add-on learns from more than "
        "gradients and pooled statistics. Use learners=1."
    )
