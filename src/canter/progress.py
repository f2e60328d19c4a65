"""Progress on standard error: a live bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

LINE_SECONDS = 5.0


class Progress:
    def __init__(self, label: str, total: int, shown: bool) -> None:
        self._label, self._total, self._shown = label, total, shown
        self._bar: Any = None
        self._last, self._line = time.monotonic(), ""

    @contextmanager
    def showing(self) -> Iterator[None]:
        if not (self._shown and sys.stderr.isatty()):
            yield
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = BarColumn(None), TextColumn("{task.description}", markup=False)
        console = Console(stderr=True)
        with Progress(*columns, console=console, redirect_stdout=False, transient=True) as bar:
            self._bar, self._task = bar, bar.add_task("compiling", total=self._total)
            yield
        self._bar = None
        self.say(self._line)

    def begin(self, how: str) -> None:
        self._last = time.monotonic()
        self.say(f"Training {self._label}, {how}")

    def say(self, line: str) -> None:
        if self._shown:
            print(line, file=sys.stderr, flush=True)

    def is_due(self) -> bool:
        return self._shown and time.monotonic() - self._last >= (0.1 if self._bar else LINE_SECONDS)

    def show(self, steps: int, rate: float, score: str) -> None:
        self._last = time.monotonic()
        left = timedelta(seconds=round(max(self._total - steps, 0) / rate)) if rate else "?"
        self._line = line = f"{steps:,}/{self._total:,} steps, {rate:,.0f}/s, {left} left, {score}"
        if self._bar:
            self._bar.update(self._task, completed=steps, description=line)
        else:
            self.say(line)
