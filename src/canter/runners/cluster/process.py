"""What Ray runs: one role in one process. JAX is not imported until the role is."""

import os
import pickle
import sys
import time
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any, NamedTuple

import ray

SLICE_SECONDS = 1.0  # a long job answers this often, so that a hang shows and Ctrl-C is prompt


class Reply(NamedTuple):
    note: Any
    seconds: float  # that it was busy
    finished: bool = True


class Role(ExitStack):
    """A part of a run. Each method returns a note for the driver, or a `Bulky`.

    A method that is a generator may be paused wherever it yields.
    """

    def prepare(self) -> Any:
        """Compile. Unlike the constructor, this may take any time."""


class Bulky(NamedTuple):
    load: Any  # which goes straight to the process that needs it
    note: Any


class Process:
    _role: Role | None = None
    _paused: Generator[None, None, Any]

    def place(self) -> tuple[str, list[int]]:
        """Its node, and the cores that it may use there."""
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else ()
        return ray.get_runtime_context().get_node_id(), sorted(cores)

    def become(self, role: bytes, path: list[str], variables: dict[str, str], cores: Any) -> Reply:
        os.dup2(2, 1)  # standard output is kept for results
        os.environ.update(variables)
        sys.path += [entry for entry in path if entry not in sys.path]
        if cores and sys.platform == "linux":
            os.sched_setaffinity(0, cores)
        self._role = pickle.loads(role)()
        return Reply(None, 0.0)

    def call(self, method: str | None, *args: Any) -> Reply:
        return self._call(method, *args)[1]

    @ray.method(num_returns=2)
    def call_bulky(self, method: str | None, *args: Any) -> tuple[Any, Reply]:
        return self._call(method, *args)

    def close(self) -> None:
        if self._role:
            self._role.close()

    def _call(self, method: str | None, *args: Any) -> tuple[Any, Reply]:
        """With no `method`, the one that was paused goes on."""
        began = time.perf_counter()
        result = getattr(self._role, method)(*args) if method else self._paused
        if isinstance(result, Generator):
            self._paused = result
            try:
                while time.perf_counter() - began < SLICE_SECONDS:
                    next(result)
                return None, Reply(None, time.perf_counter() - began, finished=False)
            except StopIteration as stop:
                result = stop.value
        load, note = result if isinstance(result, Bulky) else (None, result)
        return load, Reply(note, time.perf_counter() - began)
