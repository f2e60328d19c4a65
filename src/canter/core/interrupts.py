"""Holding Ctrl-C back while a run's state is half-changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """Turns Ctrl-C and SIGTERM into a KeyboardInterrupt that is raised only where that is safe.

    `with interrupts:` marks a section that must finish. It costs no system call, so it can stand
    in a hot loop.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._pending = False

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, error_type: object, *_: object) -> None:
        self._depth -= 1
        if self._pending and not self._depth and error_type is None:
            self._pending = False
            raise KeyboardInterrupt

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Handle the signals, unless the user's program already does, or is on another thread."""
        untouched = (signal.default_int_handler, signal.SIG_DFL)
        main = threading.current_thread() is threading.main_thread()
        ours = [number for number in SIGNALS if main and signal.getsignal(number) in untouched]
        before = [signal.signal(number, self._handle) for number in ours]
        try:
            yield
        finally:
            for number, handler in zip(ours, before, strict=True):
                signal.signal(number, handler)

    def _handle(self, *_: Any) -> None:
        if not self._depth:
            raise KeyboardInterrupt
        self._pending = True
