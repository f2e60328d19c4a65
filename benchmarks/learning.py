"""How well does each preset learn, and does each method fail with its key part switched off?

Usage: python benchmarks/learning.py table [METHODS [ENVS]] | controls [NAMES] | memory

METHODS, ENVS and NAMES are lists with commas, or `all`. Presets were tuned on seeds below 100.
These runs start at 1000, and a score is the mean of greedy episodes on Gymnasium's own environment.
"""

import statistics
import sys
import tempfile
import time
from typing import Any

import jax.numpy as jnp

import canter
from canter.analysis.statistics import mean_of
from canter.catalogue import METHODS
from canter.presets import preset_for, presets

# Each task, and its episodes for a score. The last two are trained with hindsight.
TASKS = {
    "CartPole-v1": 100,
    "CartPoleNoVelocity-v1": 100,
    "Pendulum-v1": 100,
    "Acrobot-v1": 100,
    "MountainCar-v0": 100,
    "MountainCarContinuous-v0": 100,
    "LunarLander-v3": 100,
    "MaxComponent-v0": 100_000,
    "BitFlip-v0": 1000,
    "gymnasium_robotics:FetchReach-v4": 50,
}
ZOO = {  # RL Baselines3 Zoo's benchmark.md: a mean return, and its steps
    "CartPole-v1": {
        "ppo": "500 (100k)",
        "dqn": "500 (50k)",
        "a2c": "500 (500k)",
        "trpo": "500 (100k)",
    },
    "CartPoleNoVelocity-v1": {"ppo": "500 (100k)"},
    "Pendulum-v1": {
        "sac": "-157.0 (20k)",
        "td3": "-151.9 (20k)",
        "ddpg": "-152.1 (20k)",
        "ppo": "-172.2 (100k)",
    },
    "Acrobot-v1": {"ppo": "-73.5 (1M)", "dqn": "-76.6 (100k)"},
    "MountainCar-v0": {"dqn": "-100.8 (120k)", "ppo": "-110.4 (1M)"},
    "LunarLander-v3": {"ppo": "242.1 (1M, v2)", "dqn": "154.4 (100k, v2)"},
}


def trial(method: Any, env: str, seeds: int, **settings: Any) -> tuple[list[Any], int, float]:
    """Each seed's score, the steps of one, and the wall time of all."""
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        runs = canter.train(
            method, env, seed=1000, seeds=seeds, out=out, progress=False, **settings
        )
        seconds = time.perf_counter() - start
    is_own = env in ("MaxComponent-v0", "BitFlip-v0")
    where = (
        {}
        if is_own
        else {"backend": "gymnasium", "num_envs": 2 if ":" in env else 50, "workers": 0}
    )
    scores = [canter.evaluate(run.policy, env, TASKS[env], run.seed, **where) for run in runs]
    return scores, runs[0].steps, seconds


def summary(scores: list[Any]) -> str:
    """The mean with its 95% interval over seeds, the median and the worst, as a table's cells."""
    won = scores[0].success_rate is not None
    values = [100 * score.success_rate if won else score.mean for score in scores]
    (mean, low, high), unit = mean_of(values), "%" * won
    digits = 3 if 0 < abs(mean) < 1 and not won else 0
    cells = mean, low, high, statistics.median(values), min(values)
    return "{} ({} to {}) | {} | {}".format(*(f"{x:.{digits}f}{unit}" for x in cells))


def chosen(names: Any, given: str) -> list[str]:
    return [name for name in names if given == "all" or name in given.split(",")]


def table(methods: str = "all", envs: str = "all") -> None:
    for env in chosen(TASKS, envs):
        name, addons = env.rpartition(":")[2], ["her"] * (env in list(TASKS)[-2:])
        for method in (m for m in chosen(METHODS, methods) if name in presets(m)):
            scores, steps, seconds = trial(method, env, 5, addons=addons)
            label, zoo = " + ".join([method, *addons]), ZOO.get(env, {}).get(method, "")
            print(
                f"| {name} | {label} | {summary(scores)} | {steps:,} | {seconds:.0f} | {zoo} |",
                flush=True,
            )


class UncorrectedIMPALA(canter.IMPALA):
    def ratios(self, log_ratio: Any) -> Any:
        return jnp.ones_like(log_ratio), jnp.ones_like(log_ratio)


class UncorrectedACER(canter.ACER):
    def ratios(self, pi: Any, behavior: Any) -> Any:
        return jnp.ones_like(pi)


class UnselectiveGA(canter.GA):
    def tell(self, search: Any, fitness: Any, *rest: Any) -> Any:
        return super().tell(search, jnp.arange(len(fitness)) * 1.0, *rest)


class UnrankedES(canter.ES):
    def tell(self, search: Any, fitness: Any, *rest: Any) -> Any:
        return super().tell(search, jnp.arange(len(fitness)) * 1.0, *rest)


# A method, a task that its preset learns, and what the control changes: settings, or its class.
CONTROLS: dict[str, tuple[str, str, Any]] = {
    "reinforce": ("reinforce", "CartPole-v1", {"gamma": 0}),
    "a2c": ("a2c", "Pendulum-v1", {"value_weight": 0}),
    "trpo": ("trpo", "Pendulum-v1", {"max_kl": 100, "backtracks": 1}),
    "acktr": ("acktr", "Pendulum-v1", {"damping": 1}),
    "impala": ("impala", "Pendulum-v1", UncorrectedIMPALA),
    "acer": ("acer", "CartPole-v1", UncorrectedACER),
    "pqn": ("pqn", "MountainCar-v0", {"layer_norm": False}),
    "apex": ("apex", "MountainCar-v0", {"epsilon_spread": 0}),
    "td3": ("td3", "MountainCarContinuous-v0", {"noise": "gaussian"}),
    "ddpg": ("ddpg", "MountainCarContinuous-v0", {"noise": "gaussian"}),
    "her": ("dqn", "BitFlip-v0", {}),  # the preset, without the add-on
    "es": ("es", "CartPole-v1", UnrankedES),
    "ga": ("ga", "CartPole-v1", UnselectiveGA),
    "linucb": ("linucb", "MaxComponent-v0", {"alpha": 0}),
}


def controls(names: str = "all") -> None:
    for name in chosen(CONTROLS, names):
        method, env, change = CONTROLS[name]
        if isinstance(change, type):
            method, change = change, preset_for(method, env, None, {})
        print(f"| {name} | {env} | {summary(trial(method, env, 5, **change)[0])} |", flush=True)


def memory() -> None:
    for backend in ("native", "gymnasium"):
        for kind in ("gru", None):
            scores = trial("ppo", "CartPoleNoVelocity-v1", 3, backend=backend, memory=kind)[0]
            print(
                f"backend {backend}, memory {kind}: {[round(s.mean) for s in scores]}", flush=True
            )


if __name__ == "__main__":
    {"table": table, "controls": controls, "memory": memory}[sys.argv[1]](*sys.argv[2:])
