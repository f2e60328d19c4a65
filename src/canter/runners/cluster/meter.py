"""What each role has done lately."""

import time
from collections import Counter
from collections.abc import Mapping

UNITS = {"actor": "steps", "shard": "steps", "learner": "updates", "evaluator": "episodes"}


class Meter:
    """Each reader sees the time since its own last reading."""

    def __init__(self) -> None:
        self.totals = Counter[str]()  # of each role's work, and of the values that are `noted`
        self._began, self._marks = time.perf_counter(), dict[str, Counter[str]]()
        self._greatest: dict[str, float] = {}

    def note(self, name: str, value: float) -> None:
        self.totals[f"{name} sum"] += value  # type: ignore[assignment]
        self.totals[f"{name} count"] += 1
        self._greatest[name] = max(self._greatest.get(name, value), value)

    def greatest(self) -> dict[str, float]:
        """Since the last call."""
        found, self._greatest = self._greatest, {}
        return {f"{name}_max": value for name, value in found.items()}

    def read(
        self, reader: str, busy: Mapping[str, float], sizes: Mapping[str, int]
    ) -> dict[str, float]:
        """The means of what was noted, and each role's rate and share of idle time."""
        now: Counter = Counter({f"{role} busy": seconds for role, seconds in busy.items()})
        now.update(self.totals)
        now["seconds"] = time.perf_counter() - self._began  # type: ignore[assignment]
        new, self._marks[reader] = now - self._marks.get(reader, Counter()), now
        names = [key.removesuffix(" count") for key in new if key.endswith(" count")]
        found = {f"{name}_mean": new[f"{name} sum"] / new[f"{name} count"] for name in names}
        for role, size in sizes.items():
            found[f"{role}_rate"] = new[role] / new["seconds"]
            found[f"{role}_idle"] = max(1 - new[f"{role} busy"] / (size * new["seconds"]), 0)
        return {name: float(f"{value:.4g}") for name, value in found.items()}


def in_words(found: Mapping[str, float]) -> list[str]:
    means = {"queue": "queue", "batch_queue": "batches waiting", "lag": "lag"}
    return [
        f"{word} {found[f'{n}_mean']:.1f}" for n, word in means.items() if f"{n}_mean" in found
    ] + [
        f"{role}s {found[f'{role}_rate']:,.0f} {unit}/s and {found[f'{role}_idle']:.0%} idle"
        for role, unit in UNITS.items()
        if f"{role}_rate" in found
    ]
