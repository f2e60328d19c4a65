"""Runs on Ray, and without lockstep. See docs/benchmarks.md.

Usage: python benchmarks/cluster.py [ROWS] [--peers PYTHON], where that Python has PyTorch and
ray[rllib]. It needs Linux: RLlib runs in a network namespace that has only loopback.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from speed import HERE, ours, process, summarise

EQUAL = "CartPole-v1 --preset no --backend gymnasium --actors 2 --hidden 64,64"
PEERED = {
    "ppo": "--num-envs 16 --rollout 128 --epochs 4 --minibatches 8 --steps 600000",
    "impala": "--num-envs 10 --rollout 50 --actors-per-update 2 --steps 500000",
}
LAYOUTS = [
    *(
        f"{name} CartPole-v1"
        for name in ("ppo", "a2c", "trpo", "impala", "a3c", "apex", "es", "ga")
    ),
    "ppo CartPole-v1 --learners 2",
    "sac Pendulum-v1",
    "td3 Pendulum-v1",
    "dqn BitFlip-v0 --with her",
]
CONTROL = ["a3c Pendulum-v1", "a3c Pendulum-v1 --value-weight 0"]
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]


def against_rllib(method: str, args: argparse.Namespace) -> None:
    """The first pair finds whether RLlib is faster with its learner in the driver, or apart."""

    def rate_with(learners: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            job = [peer_python(args), HERE / "peer_jobs.py", "rllib", method, learners, "15"]
            return process([*ISOLATED, *job], folder)["steps_per_second"]

    ratios, choices = [], ["0", "1"]
    for _ in range(args.pairs):
        mine = ours(f"{method} {EQUAL} {PEERED[method]}")["steps_per_second"]
        peer, *choices = max((rate_with(learners), learners) for learners in choices)
        print(
            f"  canter {mine:,.0f} steps/s, RLlib {peer:,.0f} (num_learners={choices[0]})",
            flush=True,
        )
        ratios.append(mine / peer)
    summarise(ratios)


def peer_python(args: argparse.Namespace) -> Path:
    """RLlib pins an older Gymnasium, so it has an environment of its own."""
    if not args.peers:
        args.peers = HERE.parent / ".venv-rllib/bin/python"
        subprocess.run([sys.executable, "-m", "venv", args.peers.parent.parent], check=True)
        subprocess.run(
            [args.peers, "-m", "pip", "install", "-q", "ray[rllib]", "torch"], check=True
        )
    return args.peers.absolute()


def compare(slow: str, fast: str, args: argparse.Namespace) -> None:
    ratios = []
    for seed in range(100, 100 + args.pairs):
        one, other = (ours(f"{x} --seed {seed}")["steps_per_second"] for x in (slow, fast))
        print(f"  {one:,.1f} steps/s, then {other:,.1f}", flush=True)
        ratios.append(other / one)
    summarise(ratios)


def sleepy(method: str, flags: str = "") -> Callable[[argparse.Namespace], None]:
    line = f"{method} tasks:Slow {flags} --set env.least=20 --set env.most=20"
    return partial(compare, f"{line} --actors 1 --steps 500", f"{line} --actors 16 --steps 12288")


def uneven(fixed: bool) -> Callable[[argparse.Namespace], None]:
    line = f"ppo tasks:Slow --set env.least=1 --set env.most=100 --set env.fixed={fixed}"
    line += " --num-envs 32 --workers 32"
    return partial(compare, f"{line} --steps 4096", f"{line} --steps 10240 --lockstep no")


def solve(lines: list[str], args: argparse.Namespace) -> None:
    """Each preset with 2 actors, scored on 100 greedy episodes."""
    for line in lines:
        seeds = range(1000, 1000 + args.pairs)
        scoring = "--seed 1" + " --backend gymnasium" * ("BitFlip" not in line)
        runs = [ours(f"{line} --actors 2 --seed {seed}", scoring) for seed in seeds]
        scores = ", ".join(f"{run['eval']['mean']:.1f}" for run in runs)
        rate, wait = (
            statistics.median(run[name] for run in runs)
            for name in ("steps_per_second", "compile_seconds")
        )
        print(f"  {line}: {scores}; {rate:,.0f} steps/s after {wait:.0f} s", flush=True)


def memory(args: argparse.Namespace) -> None:
    """Two runs side by side, with the proportional set size of all of each one's processes."""
    lines = {
        "impala": "impala CartPole-v1 --backend gymnasium --eval-every 200000",
        "apex": "apex CartPole-v1 --buffer-size 100000",
    }
    sizes: dict[str, list[float]] = {name: [] for name in lines}
    with tempfile.TemporaryDirectory() as folder:
        common = "--actors 2 --steps 1e9 --log-every 20000 --checkpoint-every 200000 --json"
        runs = {
            name: psutil.Popen(
                [sys.executable, "-m", "canter", "train", *f"{line} {common} --out {name}".split()],
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            for name, line in lines.items()
        }
        for _ in range(args.minutes):
            time.sleep(60)
            for name, run in runs.items():
                family = [run, *run.children(recursive=True)]
                sizes[name].append(sum(one.memory_full_info().pss for one in family) / 1e6)
        for name, run in runs.items():
            run.terminate()
            steps, found = json.loads(run.communicate()[0])["steps"], sizes[name]
            slope = np.polyfit(range(len(found[2:])), found[2:], 1)[0]
            print(f"  {name}, {steps:,} steps, MB each minute: {[round(x) for x in found]}")
            print(f"  from the third minute on, {slope:+.2f} MB a minute")


def messages(args: argparse.Namespace) -> None:
    """CPU time of the driver and of the learner for each of IMPALA's rollouts, of 320 steps."""
    import canter

    def seconds() -> np.ndarray:
        me = psutil.Process()
        (learner,) = (p for p in me.children(True) if "canter_learner" in " ".join(p.cmdline()))
        return np.array([sum(one.cpu_times()[:2]) for one in (me, learner)])

    def costs(task: str, actors: int, rollouts: int) -> np.ndarray:
        how = {"actors": actors, "num_envs": 16 * actors, "eval_every": 0}
        how |= {"steps": 320 * rollouts, "log_every": 80 * rollouts}
        with tempfile.TemporaryDirectory() as out:
            reports = canter.iterate(canter.IMPALA(encoder="nature"), task, out=out, **how)
            marks = [(report.steps / 320, *seconds()) for report in reports]
        count, *spent = np.subtract(marks[-1], marks[0])
        return 1000 * np.array(spent) / count

    for case in (("CartPole-v1", 2, 4000), ("CartPole-v1", 16, 8000), ("CoinRun-v0", 2, 160)):
        driver, learner = np.median([costs(*case) for _ in range(args.pairs)], axis=0)
        print(f"  {case[:2]}: driver {driver:.2f} ms, learner {learner:.2f} ms", flush=True)


ROWS = {
    "ppo": partial(against_rllib, "ppo"),
    "impala": partial(against_rllib, "impala"),
    "sleepy-ppo": sleepy("ppo", "--rollout 128"),
    "sleepy-impala": sleepy("impala"),
    "uneven-steps": uneven(False),
    "uneven-simulators": uneven(True),
    "solve": partial(solve, LAYOUTS),
    "control": partial(solve, CONTROL),
    "messages": messages,
    "memory": memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--minutes", type=int, default=20, help="of the memory row")
    parser.add_argument("--peers", type=Path, help="a Python that has RLlib already")
    given = parser.parse_args()
    os.environ["PYTHONPATH"] = str(HERE)  # for tasks.py
    for row in given.rows or ROWS:
        print(row, flush=True)
        ROWS[row](given)
