"""Where a run's time goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.spent: dict[str, float] = defaultdict(float)  # seconds in this sitting, on each job

    @contextmanager
    def timing(self, job: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.spent[job] += time.perf_counter() - began

    def totals(
        self, earlier: Mapping[str, float], training: Mapping[str, float]
    ) -> dict[str, float]:
        """Over all sittings. `training` stands in that job's place, if it has parts."""
        parts = {job: x for job, x in self.spent.items() if not (training and job == "training")}
        summed = Counter(earlier) + Counter({**training, **parts})
        return {job: round(seconds, 6) for job, seconds in summed.items()}
