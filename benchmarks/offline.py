"""How well canter learns and judges from logs. See docs/benchmarks.md.

Usage: python benchmarks/offline.py methods [METHODS [ENVS]] | coverage [CASES] | ranking [TASKS]

Each of those is a list with commas. Defaults were tuned on seeds below 100.
"""

import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import canter
from canter.catalogue import METHODS
from canter.judging.judge import Judge, Judging

sys.path.insert(0, str(Path(__file__).absolute().parent.parent))
from tests import tabular

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
# Linear controllers of CartPole, from poor to perfect.
GAINS = [(0, 0, 1, 0), (0, -1, 0, 1), (0, 0, 0, 1), (0, -1, 10, 0.3), (0.1, 0.5, 10, 2)]


@cache
def teachers(env: str) -> list[canter.Policy]:
    """Five policies, from poor to good. Pendulum's are the stages of one run of SAC."""
    if env == CARTPOLE:
        task = gymnasium.make(env)
        spaces = task.observation_space, task.action_space
        return [tabular.linear_policy(*spaces, np.outer(gains, [-1, 1])) for gains in GAINS]
    stages = [report.policy for report in canter.iterate("sac", env, log_every=50)]
    scores = np.array([canter.evaluate(policy, env).mean for policy in stages[:60]])
    return [*(stages[np.abs(scores - x).argmin()] for x in (-1200, -950, -700, -450)), stages[-1]]


def recorded(env: str, seed: int, episodes: dict[int, int], noise: float) -> canter.Log:
    """So many episodes of each teacher."""
    how = {"epsilon": noise} if env == CARTPOLE else {"noise_std": noise}
    folder = Path(tempfile.mkdtemp(dir="."))
    files = [
        canter.record(
            teachers(env)[i], folder / f"{i}.parquet", env, episodes=n, seed=5 * seed + i, **how
        )
        for i, n in episodes.items()
    ]
    return canter.read_log(files)


@cache
def mixed(env: str, seed: int) -> canter.Log:
    """About four fifths of its steps are the poorest teacher's, and the rest the best one's."""
    return recorded(env, seed, {0: 1000, 4: 20} if env == CARTPOLE else {0: 200, 4: 50}, 0.2)


def methods(
    names: str = "all", envs: str = "all", seeds: str = "1000:1005", *settings: str
) -> None:
    offline = [name for name, kind in METHODS.items() if kind.offline]
    given: dict[str, Any] = dict(setting.split("=") for setting in settings)
    numbers = range(*map(int, seeds.split(":")))
    for env in (CARTPOLE, PENDULUM) if envs == "all" else envs.split(","):
        print(f"{env}: {mixed(env, numbers[0])}", flush=True)
        for name in offline if names == "all" else names.split(","):
            if (name, env) in (("bcq", PENDULUM), ("td3bc", CARTPOLE)):
                continue
            runs = [
                canter.train(name, data=mixed(env, seed), seed=seed, progress=False, **given)
                for seed in numbers
            ]
            scores = [canter.evaluate(run.policy, env, seed=run.seed).mean for run in runs]
            each = ", ".join(f"{score:.0f}" for score in scores)
            print(
                f"  {name}: median {np.median(scores):.0f} ({each}), {runs[-1].seconds:.0f} s",
                flush=True,
            )


def coverage(names: str = "sampled,greedy", repeats: str = "200", first: str = "1000") -> None:
    """Each estimate's error as the log grows, and how often its interval holds the truth."""
    horizon, logger, programs = 8, 0.6, {}
    cases = {"sampled": ([0.9, 0.8, 0.8, 0.7, 0.5], False), "greedy": ([1, 1, 1, 1, 0], True)}

    def judged(up: Any, greedy: bool, episodes: int, seed: int) -> canter.Valuation:
        log, policy = (
            canter.read_log(tabular.play(logger, episodes, horizon, seed)),
            tabular.policy(up),
        )
        how = Judging(deterministic=greedy, seed=seed)
        return Judge(log, policy.spec, how, programs=programs)(policy)

    for case in names.split(","):
        up, greedy = cases[case]
        truth = tabular.exact(up, horizon)
        print(f"{case} actions, worth {truth:.4f}")
        for episodes in (2000, 20_000, 200_000):
            found = [judged(up, greedy, episodes, int(first) + seed) for seed in range(3)]
            errors = {
                name: np.sqrt(np.mean([(one.estimates[name].mean - truth) ** 2 for one in found]))
                for name in found[0].estimates.keys() - {"step_mean"}
            }
            shown = ", ".join(f"{name} {error:.4f}" for name, error in sorted(errors.items()))
            print(f"  error at {episodes:,} episodes: {shown}", flush=True)
        found = [judged(up, greedy, 2000, int(first) + seed) for seed in range(int(repeats))]
        for name in errors:
            each = [one.estimates[name] for one in found]
            held = sum(bool(one and one.low <= truth <= one.high) for one in each)
            print(f"  {name}: covers {held} of {repeats}, declines {each.count(None)}", flush=True)


def ranking(
    tasks: str = "chain,CartPole-v1,Pendulum-v1", seed: str = "1000", *settings: str
) -> None:
    def show(
        task: str, log: canter.Log, policies: list[Any], truths: list[float], **how: Any
    ) -> None:
        found = [
            canter.ope(policy, log, seed=int(seed), progress=False, **how) for policy in policies
        ]
        print(f"{task}\n  truth: {', '.join(f'{truth:.4g}' for truth in truths)}")
        print(f"  effective size: {', '.join(f'{one.effective_sample_size:.0f}' for one in found)}")
        for name in ("is", "pdis", "wis", "wpdis", "dm", "dr"):
            values = [one.estimates[name] and one.estimates[name].mean for one in found]
            right = None not in values and (np.argsort(values) == np.argsort(truths)).all()
            shown = ", ".join("declines" if x is None else f"{x:.4g}" for x in values)
            print(f"  {name}: {shown}{'; in the right order' * int(right)}", flush=True)

    given: dict[str, Any] = dict(setting.split("=") for setting in settings)
    for task in tasks.split(","):
        if task == "chain":
            ups = [0.3, 0.4, 0.5, 0.6, 0.7]
            for horizon in (5, 10, 20):
                log = canter.read_log(tabular.play(0.5, 20_000, horizon, int(seed)))
                truths = [tabular.exact(up, horizon) for up in ups]
                policies = [*map(tabular.policy, ups)]
                show(f"chain, horizon {horizon}", log, policies, truths, deterministic=False)
        else:
            log = recorded(task, int(seed), dict.fromkeys(range(5), 100), 0.2)
            truths = [canter.evaluate(policy, task, 1000).mean for policy in teachers(task)]
            show(task, log, teachers(task), truths, **given)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        {"methods": methods, "coverage": coverage, "ranking": ranking}[sys.argv[1]](*sys.argv[2:])
