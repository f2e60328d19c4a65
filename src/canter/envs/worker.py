"""Simulators in a process of their own, and the trainer's handle on it.

A worker is a fresh interpreter, never a fork: that is safe after JAX has started, needs no
`__main__` guard in the user's script, and does not import JAX.
"""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from canter.core.errors import CanterError, SettingError, SimulatorError
from canter.envs.simulators import Recipe, Simulators

GRACE = 5.0  # seconds that simulators get to close before their process is killed
STARTUP = 120.0  # seconds that an interpreter gets to start, whatever the timeout of a step


def failure(error: Exception) -> CanterError:
    """What to report for an exception out of a simulator."""
    if isinstance(error, CanterError):
        return error
    what = " ".join(f"{type(error).__name__}: {error}".split())
    return SimulatorError(f"raised {what}", "".join(traceback.format_exception(error)))


def portable(recipe: Recipe) -> bytes:
    try:
        return cloudpickle.dumps(recipe)
    except Exception as error:
        raise SettingError(
            f"The environment's function cannot be sent to a worker process ({error}). "
            "Open such resources inside the function, or use workers=0."
        ) from None


class Worker:
    """Holds `count` simulators. `send` starts one of their methods, and `receive` waits for it."""

    def __init__(self, recipe: bytes, count: int, timeout: float) -> None:
        ours, theirs = socket.socketpair()
        start = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno()), *map(str, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is kept for results
                env={"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", **os.environ},
                start_new_session=True,  # Ctrl-C goes to the trainer, which saves and closes us
            )
        self._pipe = Connection(ours.detach())
        self._poll = select.poll()
        self._poll.register(self._pipe, select.POLLIN)
        self._timeout, self._owed = timeout * count, False
        self.send("start", recipe, count)

    def __str__(self) -> str:
        return f"worker process {self._process.pid}"

    def send(self, command: str, *args: Any) -> None:
        if self._owed:  # an interrupted call's answer
            with suppress(CanterError):
                self.receive()
        self._command, self._owed = command, True
        self._seconds = self._timeout + (STARTUP if command == "start" else 0)
        self._due = time.monotonic() + self._seconds
        dumps = cloudpickle.dumps if command == "call" else pickle.dumps
        with suppress(OSError):  # `receive` reports a dead worker
            self._pipe.send_bytes(dumps((command, args)))

    def fileno(self) -> int:
        """Readable once there is an answer."""
        return self._pipe.fileno()

    @property
    def has_failed(self) -> bool:
        return self._process.poll() is not None or time.monotonic() > self._due

    def receive(self) -> Any:
        # A simulator's own children can hold the pipe open, so a death is also looked for.
        while not self._poll.poll(1000 * min(self._seconds, 1)) and self._process.poll() is None:
            if time.monotonic() > self._due:
                self._owed = False
                self._kill()
                raise SimulatorError(
                    f"did not finish {self._command} in {self._seconds:g} s (step_timeout)"
                )
        self._owed = False
        try:
            if not self._poll.poll(0):
                raise EOFError
            ok, result = pickle.loads(self._pipe.recv_bytes())
        except EOFError, OSError:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE)
            self._kill()
            raise SimulatorError(
                f"died in {self._command} with status {self._process.returncode}"
            ) from None
        if not ok:
            raise result
        return result

    def hang_up(self) -> None:
        """Ask the worker to close its simulators and exit."""
        if not self._pipe.closed:
            self._pipe.close()
            self._deadline = time.monotonic() + GRACE

    def close(self) -> None:
        self.hang_up()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(self._deadline - time.monotonic(), 0))
        finally:
            self._kill()

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any process that it started
        self._process.wait()


def serve() -> None:
    pipe, simulators = Connection(int(sys.argv[1])), Simulators([])
    threading.Thread(target=_follow_parent, args=[os.getppid()], daemon=True).start()
    try:
        while True:
            command, args = pickle.loads(pipe.recv_bytes())
            try:
                if command == "start":
                    recipe = pickle.loads(args[0])
                    simulators.envs.extend(recipe() for _ in range(args[1]))
                    command, args = "spaces", ()
                dumps = cloudpickle.dumps if command in ("call", "spaces") else pickle.dumps
                answer = dumps((True, getattr(simulators, command)(*args)))
            except Exception as error:
                answer = pickle.dumps((False, failure(error)))
            pipe.send_bytes(answer)
    except EOFError, OSError:
        pass
    finally:
        simulators.close()


def _follow_parent(parent: int) -> None:
    """A simulator that hangs would never notice that the trainer was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(GRACE)
    os.killpg(0, signal.SIGKILL)
