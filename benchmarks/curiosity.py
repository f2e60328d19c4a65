"""Do the bonuses explore, and do the models of the world predict? See docs/benchmarks.md.

Usage: python benchmarks/curiosity.py ROW [NAMES [TASKS]], with lists that have commas.

Defaults and presets were tuned on seeds below 100, and never on SparsePendulum-v0.
These runs start at 1000.
"""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

import canter
from canter.analysis.statistics import mean_of
from canter.catalogue import ADDONS

SEEDS = range(1000, 1005)
ON_NUMBERS = "rnd,forward,disagreement,vdm,ex2"
SPARSE = "Chain-v0,Maze-v0,SparseMountainCar-v0,Corridors-v0,SparsePendulum-v0"
LARGE = {"size": 32, "rewards": False}


def runs(method: Any, env: str, **settings: Any) -> Iterator[canter.Run]:
    with tempfile.TemporaryDirectory() as out:
        how = {"seed": SEEDS[0], "seeds": len(SEEDS), "eval_every": 0, "progress": False}
        yield from canter.train(method, env, out=out, **how | settings)


def show(label: str, values: list[float], form: str = ".0f") -> None:
    mean, low, high = (format(x, form) for x in mean_of(values))
    print(f"{label}: {mean} ({low} to {high}); {[format(x, form) for x in values]}", flush=True)


def first_step(run: canter.Run, metric: str, level: float) -> float:
    return next((row["steps"] for row in run.metrics if row.get(metric, -np.inf) >= level), np.inf)


def sparse(names: str = f"none,{ON_NUMBERS}", tasks: str = SPARSE) -> None:
    """The last policy's wins in 100 episodes, and when training first won 90 of 100."""
    for task in tasks.split(","):
        for name in names.split(","):
            found: dict[str, list[float]] = {"sampled": [], "greedy": [], "steps": []}
            for run in runs("ppo", task, steps=1_000_000, addons=[name] * (name != "none")):
                for way in ("sampled", "greedy"):
                    score = canter.evaluate(run.policy, task, 100, deterministic=way == "greedy")
                    found[way].append(round(100 * score.mean))
                found["steps"].append(first_step(run, "return_mean", 0.9))
            print(f"{task}, {name}: {found}", flush=True)


def rooms(name: str, maze: dict[str, Any], steps: int) -> list[float]:
    """How many a run visits. DQN acts at random until its warm-up ends."""
    keys = {"count_keys": ("room",)} if maze.get("television") else {}
    method, addon = canter.DQN(warmup=steps + 1), canter.Visits(**keys)
    if name != "random":
        method, addon = canter.PPO(epochs=4), ADDONS[name](extrinsic_weight=0, **keys)
    how = {"steps": steps, "num_envs": 8, "addons": [addon], "env_kwargs": maze}
    return [run.metrics[-1]["visited"] for run in runs(method, "Maze-v0", **how)]


def coverage(names: str = f"random,{ON_NUMBERS},ficm") -> None:
    for name in names.split(","):
        view = "pixels" if name == "ficm" else "room"
        show(name, rooms(name, LARGE | {"view": view}, 300_000))


def noise(names: str = "random,forward,disagreement") -> None:
    for name in names.split(","):
        show(name, rooms(name, LARGE | {"television": True}, 300_000))


def depth() -> None:
    """The head's error on the maze's frames, as a share of the variance of depths."""
    how = {"steps": 40_000, "epochs": 4, "memory": "lstm", "memory_layers": 2, "memory_size": 32}
    for weight in (1, 1e-30):
        addons = [canter.Predict(weight=weight)]
        found = runs("ppo", "CoinRunMaze-v0", addons=addons, wrappers=["show_last"], **how)
        show(f"weight {weight}", [run.metrics[-1]["predict_error"] for run in found], ".3f")


def frames(kind: str = "next_frame") -> None:
    """Errors on unseen levels, as a share of the baseline's."""
    shares = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as out:
            how = {"steps": 40_000, "seed": seed, "out": out, "progress": False}
            scores = canter.model(kind, "CoinRun-v0", **how, env_kwargs={"num_levels": 500}).scores
        print(scores, flush=True)
        shares.append(
            scores["frame_error"] / scores.get("copy_error", scores.get("one_colour_error"))
        )
    show(kind, shares, ".3f")


def mbpo(names: str = "mbpo,sac,no-model,untrained") -> None:
    """Steps until 50 greedy episodes first have a mean of -200. All have equal SAC settings."""
    cases = {
        "mbpo": ("mbpo", {}),
        "sac": ("sac", {"updates_per_step": 1, "warmup": 200, "steps": 3000}),
        "no-model": ("mbpo", {"real_share": 1}),
        "untrained": ("mbpo", {"model_learning_rate": 0, "model_warmup": 0, "steps": 1500}),
    }
    for name in names.split(","):
        method, changes = cases[name]
        how = {"eval_every": 100, "log_every": 100, "eval_episodes": 50}
        found = runs(method, "Pendulum-v1", **how, **changes)
        print(f"{name}: {[first_step(run, 'eval_return', -200) for run in found]}", flush=True)


def gcg(budgets: str = "5000,20000") -> None:
    """Safe steps, of 200, over 200 greedy episodes."""
    values = {"collision": False, "bootstrap": True, "hold": 1}
    cases = {
        "horizon 12": {},
        "horizon 1": {"horizon": 1, "hold": 1},
        "horizon 1, as double DQN": {"horizon": 1} | values,
    }
    for steps, name in itertools.product(budgets.split(","), cases):
        found = runs("gcg", "Driving-v0", steps=int(steps), **cases[name])
        scores = [canter.evaluate(run.policy, "Driving-v0", 200).mean for run in found]
        show(f"{steps} steps, {name}", scores)


if __name__ == "__main__":
    ROWS = sparse, coverage, noise, depth, frames, mbpo, gcg
    {row.__name__: row for row in ROWS}[sys.argv[1]](*sys.argv[2:])
