"""Do the presets solve their tasks, and does memory do what a feed-forward network cannot?

Usage: python benchmarks/learning.py presets [METHOD [ENV]] | memory

Presets were tuned on seeds below 100. These runs start at 1000, and every score is the mean of
100 greedy episodes on Gymnasium's own environment.
"""

import sys
import tempfile
import time
from typing import Any

import canter
from canter.catalogue import METHODS
from canter.envs.builtin import BUILTINS
from canter.presets import presets


def report(label: str, method: str, env: str, seeds: int, **settings: Any) -> None:
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        runs = canter.train(
            method, env, seed=1000, seeds=seeds, out=out, progress=False, **settings
        )
        seconds = time.perf_counter() - start
    scores = sorted(
        canter.evaluate(run.policy, env, seed=run.seed, backend="gymnasium", num_envs=100).mean
        for run in runs
    )
    goal = BUILTINS[env].solved
    print(
        f"{label}: {sum(score >= goal for score in scores)} of {seeds} reach {goal}, in "
        f"{runs[0].steps:,} steps each and {seconds:.0f} s in all: {[round(x, 1) for x in scores]}",
        flush=True,
    )


def check_presets(only_method: str | None = None, only_env: str | None = None) -> None:
    for method in [only_method] if only_method else METHODS:
        solvable = [env for env in presets(method) if env in BUILTINS and BUILTINS[env].solved]
        for env in [only_env] if only_env else solvable:
            report(f"{method} on {env}", method, env, 10)


def check_memory() -> None:
    for backend in ("native", "gymnasium"):
        for memory in ("gru", None):
            label = f"ppo, backend {backend}, memory {memory}"
            report(label, "ppo", "CartPoleNoVelocity-v1", 3, backend=backend, memory=memory)


if __name__ == "__main__":
    {"presets": check_presets, "memory": check_memory}[sys.argv[1]](*sys.argv[2:])
