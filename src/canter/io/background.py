"""Writing while training goes on. Hashing and waiting for the disk leave the interpreter free."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """One round of work at a time. Its error is raised by the next call."""

    def __init__(self) -> None:
        self._work: Future[object] | None = None
        self._thread = ThreadPoolExecutor(1)  # each new one could keep a heap of freed memory

    def start(self, jobs: Sequence[Callable[[], None]]) -> None:
        self.wait()
        self._work = self._thread.submit(lambda: [job() for job in jobs])

    def check(self) -> None:
        if self._work and self._work.done():
            self.wait()

    def abandon(self) -> None:
        """Let the work end, and drop its error, since another is being raised."""
        if self._work:
            self._work.exception()

    def wait(self) -> None:
        work, self._work = self._work, None
        if work:
            work.result()
